"""Writes a tiny model as its family's real checkpoint is stored: its dtype, its tensors' names and its shards."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tiny import RECIPES


def renamed(key, names):
    for pattern, replacement in names.items():
        key = re.sub(pattern, replacement, key)
    return key


def tensors_of(model, storage):
    """A tied weight is stored once."""
    twice = {name for name, _ in model.named_parameters(remove_duplicate=False)} - set(dict(model.named_parameters()))
    state = {name: x for name, x in model.state_dict().items() if name not in twice}
    state |= {name: torch.ones(2) for name in storage.extra}
    return as_stored(state, storage)


def as_stored(state, storage):
    return {
        renamed(name, storage.names): x.to(storage.dtype if x.is_floating_point() else x.dtype, copy=True)
        for name, x in state.items()
    }


def write_weights(tensors, folder, shards=1):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    homes = {name: files[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: x for name, x in tensors.items() if homes[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def save(name, model, processor, folder):
    storage = RECIPES[name].storage
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    saved = folder / "model.safetensors"
    tensors = as_stored(load_file(saved), storage) if storage.converted else tensors_of(model, storage)
    saved.unlink()
    write_weights(tensors, folder, storage.shards)
    if storage.config is not None:
        (folder / "config.json").write_text(
            json.dumps(storage.config(json.loads((folder / "config.json").read_text())))
        )
    edit_json(folder / "config.json", lambda config: config.update(dtype=str(storage.dtype).removeprefix("torch.")))
    return folder


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))
