"""A folder gives the tower that transformers loads from it, however its weights were saved."""

import json
import pickle
from pathlib import Path

import numpy as np
import published
import pytest
import torch
import transformers as hf
from huggingface_hub.errors import EntryNotFoundError
from own import logit_error, reference_rows
from published import edit_json, tensors_of, write_weights
from safetensors.torch import save_file
from support import pictures, relative_error
from tiny import MODELS
from tiny.recipe import CLIP_NAMES, QWEN_NAMES, Storage

from visionbridge import Encoder, VisionBridgeError
from visionbridge.checkpoints import locating
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.partial_loading import load_tower
from visionbridge.export import export_model
from visionbridge.export.sources.models import load_model_source
from visionbridge.integrations import transformers as integration

(IMAGE,) = pictures((70, 50))
PROJECTOR = "model.multi_modal_projector.linear_2.weight"
LLAVA_TOWER = "vision_tower", "multi_modal_projector"


def without_weights(name, folder):
    model, processor = MODELS[name]()
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, tensors_of(model, Storage(torch.float32))


def tower_of(folder):
    return load_model_source(Checkpoint.find(folder), None, {})


def assert_as_in_transformers(folder, processor):
    theirs, subject = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), tower_of(folder)
    assert relative_error(subject.reference.image_embeddings(IMAGE), reference_rows(theirs, processor, IMAGE)) < 1e-6
    sample = subject.language.embedding
    np.testing.assert_array_equal(sample.rows, theirs.get_input_embeddings().weight.detach()[sample.ids])


def negated(tensors):
    return {name: -x for name, x in tensors.items()}


def stale_index(tensors, folder):
    write_weights(negated(tensors), folder, 3)
    write_weights(tensors, folder)


def stale_index_alone(tensors, folder):
    stale_index(tensors, folder)
    for shard in folder.glob("model-*"):
        shard.unlink()


def stale_pickle(tensors, folder):
    torch.save(negated(tensors), folder / "pytorch_model.bin")
    write_weights(tensors, folder, 2)


def stale_pickled_index(tensors, folder):
    pickled_shards(negated(tensors), folder)
    torch.save(tensors, folder / "pytorch_model.bin")


def pickled_shards(tensors, folder):
    homes = {name: f"pytorch_model-{len(name) % 2}.bin" for name in tensors}
    for file in set(homes.values()):
        torch.save({name: x for name, x in tensors.items() if homes[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def file_named_in_the_config(tensors, folder):
    write_weights(negated(tensors), folder)
    save_file(tensors, folder / "tuned.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights="tuned.safetensors"))


def index_with_other_names(tensors, folder):
    write_weights(tensors, folder, 3)
    edit_json(
        folder / "model.safetensors.index.json",
        lambda index: index.update(weight_map={f"old.{name}": x for name, x in index["weight_map"].items()}),
    )


def tensor_in_two_shards(tensors, folder):
    write_weights(tensors | {PROJECTOR: -tensors[PROJECTOR]}, folder, 2)
    save_file({PROJECTOR: tensors[PROJECTOR], "other": torch.ones(1)}, folder / "patch.safetensors")
    edit_json(folder / "model.safetensors.index.json", lambda i: i["weight_map"].update(other="patch.safetensors"))


def buffers_and_layers_that_are_no_longer_used(tensors, folder):
    extra = {"model.vision_tower.embeddings.position_ids": torch.arange(17)[None]}
    write_weights(tensors | extra | {"model.vision_tower.head.probe": torch.ones(3)}, folder)


def no_layers_after_the_feature_layer(tensors, folder):
    unused = "vision_tower.encoder.layers.2.", "post_layernorm"
    write_weights({name: x for name, x in tensors.items() if not any(part in name for part in unused)}, folder)


@pytest.mark.parametrize(
    "write",
    [
        *(stale_index, stale_index_alone, stale_pickle, stale_pickled_index, pickled_shards),
        *(file_named_in_the_config, index_with_other_names, tensor_in_two_shards),
        *(buffers_and_layers_that_are_no_longer_used, no_layers_after_the_feature_layer),
    ],
)
def test_the_files_are_those_that_transformers_reads(write, tmp_path):
    _, processor, tensors = without_weights("llava-clip", tmp_path)
    write(tensors, tmp_path)
    assert_as_in_transformers(tmp_path, processor)


def test_a_pickle_from_before_zip_files_is_read_only_where_pytorch_can_do_so_safely(tmp_path):
    _, processor, tensors = without_weights("llava-clip", tmp_path)
    torch.save(tensors, file := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(VisionBridgeError, match=r"pytorch_model\.bin .* not in the zipfile format"):
            tower_of(tmp_path)
    else:
        assert_as_in_transformers(tmp_path, processor)


def test_weights_that_are_missing_but_never_used_leave_no_trace_in_the_bundle(tmp_path):
    model, processor, tensors = without_weights("llava-clip", tmp_path / "model")
    no_layers_after_the_feature_layer(tensors, tmp_path / "model")
    encoder = Encoder.load(export_model(tmp_path / "model", tmp_path / "b", engine=False).folder, "cpu")
    assert relative_error(encoder.encode([IMAGE])[0].embeddings, reference_rows(model, processor, IMAGE)) < 1e-4


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("qwen2-vl", {}),
        ("qwen2.5-vl", {}),
        ("qwen2.5-vl", QWEN_NAMES),
        ("qwen2.5-vl", {r"^model\.language_model\.embed_tokens\.": "lm_head."}),
        ("llava-next", {}),
        ("gemma3", {r"vision_tower\.": "vision_tower.vision_model."}),
        ("gemma3", CLIP_NAMES),
        ("blip2-opt", {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}),
    ],
)
def test_tensors_are_found_under_every_name_that_transformers_takes(name, names, tmp_path):
    model, processor, _ = without_weights(name, tmp_path)
    write_weights(tensors_of(model, Storage(torch.bfloat16, names=names)), tmp_path, 2)
    assert_as_in_transformers(tmp_path, processor)


def test_the_attention_that_a_model_was_trained_with_need_not_be_installed(tmp_path):
    model, processor, tensors = without_weights("idefics3", tmp_path)
    write_weights(tensors, tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(attn_implementation="flash_attention_2"))
    rows = tower_of(tmp_path).reference.image_embeddings(IMAGE)
    assert relative_error(rows, reference_rows(model, processor, IMAGE)) < 1e-6


def test_the_llms_shards_are_not_downloaded_and_need_not_be_sound(tmp_path, monkeypatch):
    model, _, tensors = without_weights("llava-clip", folder := tmp_path / "commit")
    homes = {name: "llm" if ".language_model.layers" in name or "lm_head" in name else "tower" for name in tensors}
    save_file({name: x for name, x in tensors.items() if homes[name] == "tower"}, folder / "tower.safetensors")
    (folder / "llm.safetensors").write_bytes(b"half a download")
    index = {"weight_map": {name: f"{home}.safetensors" for name, home in homes.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    asked = []

    def download(repository, name, revision):
        asked.append(name)
        if not (path := Path(repository) / name).exists():
            raise EntryNotFoundError(name)
        return path

    monkeypatch.setattr(locating, "hf_hub_download", download)
    for revision in None, "commit":
        tower = load_tower(Checkpoint(str(folder), revision), LLAVA_TOWER).model
        assert torch.equal(tower.multi_modal_projector.linear_2.weight, model.get_parameter(PROJECTOR))
    assert "tower.safetensors" in asked and "llm.safetensors" not in asked


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.vision_model.post_layernorm.bias"), "lacks 1 weights.*post_layernorm.bias"),
        (lambda weights: weights.update({"model.connector.lora_A": torch.ones(2)}), "no place.*lora_A.*merge_and"),
        (lambda weights: weights.update({"model.connector.q": torch.ones(2, dtype=torch.uint8)}), "quantized"),
        (lambda weights: weights.update({"model.connector.qweight": torch.ones(2, dtype=torch.int32)}), "quantized"),
        (lambda weights: weights.update({"model.vision_model.post_layernorm.bias": torch.ones(2)}), "shape.*config"),
        (lambda weights: weights.pop("model.text_model.embed_tokens.weight"), "lacks the LLM's embedding table"),
    ],
)
def test_weights_that_do_not_fit_the_tower_are_refused(tmp_path, change, message):
    *_, tensors = without_weights("idefics3", tmp_path)
    change(tensors)
    write_weights(tensors, tmp_path)
    with pytest.raises(VisionBridgeError, match=message):
        tower_of(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model-00001-of-00003.safetensors").unlink(), "lacks model-00001.*again"),
        (lambda folder: (folder / "model-00001-of-00003.safetensors").write_text("version https"), "model-00001"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), r"index\.json"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), r"has no model\.safetensors"),
        (lambda folder: (folder / "config.json").write_text("[]"), r"config\.json"),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "llava", "mm_vision_tower": "x"}'),
            "--projector",
        ),
    ],
)
def test_a_folder_that_transformers_cannot_use_gets_a_message(damage, message, tmp_path):
    model, processor = MODELS["llava-clip"]()
    damage(published.save("llava-clip", model, processor, tmp_path))
    with pytest.raises(VisionBridgeError, match=message):
        tower_of(tmp_path)


def packed(**shapes):
    return {
        name: torch.zeros(shape, dtype=torch.int32 if name[0] in "qg" else torch.half) for name, shape in shapes.items()
    }


QUANTIZED = {
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 16, "modules_to_not_convert": ["visual"]},
        lambda w: packed(qweight=(w.shape[1], len(w) // 8), qzeros=(3, len(w) // 8), scales=(3, len(w))),
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 16},
        lambda w: packed(qweight=(w.shape[1] // 8, len(w)), qzeros=(3, 6), scales=(3, len(w)), g_idx=w.shape[1:]),
    ),
    "bitsandbytes": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": ["visual", "lm_head"]},
        lambda w: {"weight": torch.zeros(w.numel() // 2, 1, dtype=torch.uint8), "weight.absmax": torch.ones(36)},
    ),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": ["model.visual", "lm_head"]},
        lambda w: {
            "weight": (w * 64).to(torch.float8_e4m3fn),
            "weight_scale_inv": torch.full((len(w) // 16, w.shape[1] // 16), 1 / 64),
        },
    ),
}


def with_quantized_llm(method, folder):
    (model, processor, _), (settings, pack) = without_weights("qwen2-vl", folder), QUANTIZED[method]
    tensors = tensors_of(model, Storage(torch.bfloat16, names=QWEN_NAMES))
    for name in [name for name in tensors if name.startswith("model.layers.") and name.endswith("proj.weight")]:
        tensors |= {name.removesuffix("weight") + part: x for part, x in pack(tensors.pop(name)).items()}
    write_weights(tensors, folder, 2)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return model, processor


@pytest.mark.parametrize("method", QUANTIZED)
def test_a_16_bit_tower_beside_a_quantized_llm(method, tmp_path):
    model, processor = with_quantized_llm(method, tmp_path / "model")
    bundle = export_model(tmp_path / "model", tmp_path / "b", precision=[], engine=False)
    encoder = Encoder.load(bundle.folder, "cpu")
    assert relative_error(encoder.encode([IMAGE])[0].embeddings, reference_rows(model, processor, IMAGE)) < 1e-4
    if method == "fp8":  # the one that transformers loads with no other package
        model = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "model", dtype=torch.float32).float()
        llm = integration.load_llm(encoder)
    else:  # the checkpoint that it was made from serves too
        llm = integration.load_llm(encoder, published.save("qwen2-vl", model, processor, tmp_path / "original"))
    assert logit_error(encoder, llm, model, processor, IMAGE) < 1e-4
