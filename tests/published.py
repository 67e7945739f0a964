"""Writes a tiny model as its family's real checkpoint is stored: its dtype, its tensors' names and its shards."""

import json
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

# From today's names to those that transformers saved before 4.52, which most checkpoints still have.
LLAVA_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.": "",
}
CLIP_NAMES = LLAVA_NAMES | {r"^vision_tower\.": "vision_tower.vision_model."}
QWEN_NAMES = {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."}


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    shards: int = 1
    names: dict = field(default_factory=dict)
    extra: tuple = ()
    """Tensors that transformers has no place for."""


STORAGE = {
    "idefics3": Storage(torch.bfloat16),
    "smolvlm": Storage(torch.float32),
    "llava-clip": Storage(torch.float16, 3, CLIP_NAMES),
    "llava-siglip": Storage(torch.float16, 1, CLIP_NAMES),
    "qwen2-vl": Storage(torch.bfloat16, 2, QWEN_NAMES),
    "qwen2.5-vl": Storage(torch.bfloat16, 2, QWEN_NAMES),
    "qwen3-vl": Storage(torch.bfloat16, 2),
    "qwen3.5": Storage(torch.bfloat16, 2, extra=("mtp.fc.weight",)),
    "mistral3": Storage(torch.bfloat16, 10, LLAVA_NAMES),
    "pixtral": Storage(torch.bfloat16, 6, LLAVA_NAMES),
    "llava-next": Storage(torch.float16, 4, CLIP_NAMES),
    "llava-onevision": Storage(torch.float16, 4, CLIP_NAMES),
    "internvl": Storage(torch.bfloat16, 4, LLAVA_NAMES),
    "gemma3": Storage(torch.bfloat16, 2, CLIP_NAMES),
    "gemma4": Storage(torch.bfloat16),
    "paligemma": Storage(torch.float32, 3, CLIP_NAMES),
    "blip2-opt": Storage(torch.float32, 2),
    "blip2-t5": Storage(torch.float32, 2),
    "instructblip": Storage(torch.float32, 4),
    "idefics2": Storage(torch.float32, 7),
    "idefics": Storage(torch.bfloat16, 2),
}


def renamed(key, names):
    for pattern, replacement in names.items():
        key = re.sub(pattern, replacement, key)
    return key


def tensors_of(model, storage):
    """A tied weight is stored once."""
    twice = {name for name, _ in model.named_parameters(remove_duplicate=False)} - set(dict(model.named_parameters()))
    state = {name: x for name, x in model.state_dict().items() if name not in twice}
    state |= {name: torch.ones(2) for name in storage.extra}
    return {renamed(name, storage.names): x.to(storage.dtype, copy=True) for name, x in state.items()}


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
    storage = STORAGE[name]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    write_weights(tensors_of(model, storage), folder, storage.shards)
    edit_json(folder / "config.json", lambda config: config.update(dtype=str(storage.dtype).removeprefix("torch.")))
    return folder


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))
