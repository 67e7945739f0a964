import json
import shutil

import pytest
import torch
from own import reference_rows
from safetensors.torch import load_file, save_file
from support import pictures, relative_error
from tiny import ENCODER, HIDDEN, MODELS

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.export import export_model
from visionbridge.export.families import llava

(IMAGE,) = pictures((70, 50))


def error_of(bundle, model, processor):
    ours = Encoder.load(bundle.folder, "cpu").encode([IMAGE])[0].embeddings
    return relative_error(ours, reference_rows(model, processor, IMAGE))


def export(source, tmp_path, *arguments, **options):
    return export_model(source, tmp_path / "out", *arguments, precision=[], engine=False, **options)


@pytest.fixture
def checkpoint(tiled, tmp_path):
    return shutil.copytree(tiled.checkpoint, tmp_path / "checkpoint")


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("kind", "layer", "strategy", "rows", "layers"),
    [("clip", -1, "full", 17, 3), ("clip", [0, -3], "default", 16, 1), ("siglip", -2, "default", 15, 2)],
)
def test_feature_layers_and_strategies(kind, layer, strategy, rows, layers, tmp_path):
    model, processor = random_models.llava(ENCODER, HIDDEN, kind, layer, strategy)
    bundle = export(model, tmp_path, processor)
    assert error_of(bundle, model, processor) < 1e-4
    assert bundle.manifest.rows_per_item == rows
    assert sum(".layers." in tap.module and tap.side == "output" for tap in bundle.manifest.taps) == layers


def test_a_loaded_model_is_left_as_it_was(tmp_path):
    model, processor = MODELS["idefics3"]()
    model.bfloat16().train().set_attn_implementation("eager")
    bundle = export(model, tmp_path, processor, processor_overrides={"do_image_splitting": False})
    assert (model.dtype, model.model.vision_model.training) == (torch.bfloat16, True)
    assert model.config.vision_config._attn_implementation == "eager"
    assert processor.image_processor.do_image_splitting
    processor.image_processor.do_image_splitting = False
    assert error_of(bundle, model.float().eval(), processor) < 1e-4


def test_only_the_towers_shards_are_opened_under_their_old_names_too(exported, tmp_path):
    source = exported("llava-clip")
    folder = shutil.copytree(source.checkpoint, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    shards, index = {}, {}
    for name, tensor in source.model.state_dict().items():
        old = name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")
        old = old.replace("language_model.", "language_model.model.")
        needed = "embed_tokens" in old or not old.startswith(("language_model", "lm_head"))
        index[old] = f"part-{len(old) % 2}.safetensors" if needed else "llm.safetensors"
        shards.setdefault(index[old], {})[old] = tensor
    for shard, tensors in shards.items():
        save_file(tensors, folder / shard)
    (folder / "llm.safetensors").write_bytes(b"opening this would fail")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert error_of(export(folder, tmp_path), source.model, source.processor) < 1e-4


def test_a_pickled_checkpoint(tiled, checkpoint, tmp_path):
    torch.save(load_file(checkpoint / "model.safetensors"), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    assert error_of(export(checkpoint, tmp_path), tiled.model, tiled.processor) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.vision_model.post_layernorm.bias"), "lacks 1 weights.*post_layernorm.bias"),
        (lambda weights: weights.update({"model.connector.lora_A": torch.ones(2)}), "no place.*lora_A"),
        (lambda weights: weights.update({"model.connector.q": torch.ones(2, dtype=torch.uint8)}), "quantized"),
        (lambda weights: weights.update({"model.vision_model.post_layernorm.bias": torch.ones(2)}), "Cannot load"),
    ],
)
def test_weights_that_do_not_fit_the_tower_are_refused(checkpoint, tmp_path, change, message):
    weights = {name: tensor.clone() for name, tensor in load_file(checkpoint / "model.safetensors").items()}
    change(weights)
    save_file(weights, checkpoint / "model.safetensors")
    with pytest.raises(VisionBridgeError, match=message):
        export(checkpoint, tmp_path)


def test_a_checkpoints_own_code_is_never_run_unasked(checkpoint, tmp_path):
    (checkpoint / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"processor_class": "Custom", "auto_map": {"AutoProcessor": "custom.Custom"}}
    edit_json(checkpoint / "processor_config.json", lambda settings: settings.update(custom))
    edit_json(checkpoint / "config.json", lambda c: c.update(auto_map={"AutoConfig": "custom.Custom"}))
    with pytest.raises(VisionBridgeError, match="--trust-remote-code"):
        export(checkpoint, tmp_path)
    edit_json(checkpoint / "config.json", lambda c: c.update(model_type="custom"))
    with pytest.raises(VisionBridgeError, match=r"'custom' is not supported.*idefics3.*llava.*smolvlm"):
        export(checkpoint, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"do_image_spliting": False}, "no setting 'do_image_spliting'.*do_image_splitting"),
        ({"do_image_splitting": "no"}, "true or false"),
        ({"resample": 0}, "resample=.*not supported"),
        ({"size": {"height": 64, "width": 64}}, "size=.*not supported"),
        ({"size.longest_edge": -5}, "refuses|positive"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(tiled, tmp_path, overrides, message):
    with pytest.raises(VisionBridgeError, match=message):
        export(tiled.checkpoint, tmp_path, processor_overrides=overrides)
    assert not list(tmp_path.iterdir())


def test_a_processor_that_miscounts_the_class_token_fails_the_gate(tmp_path):
    model, processor = MODELS["llava-clip"]()
    processor.num_additional_image_tokens = 0
    with pytest.raises(GateError, match="16 rows"):
        export(model, tmp_path, processor)


def test_a_wrong_wrapper_fails_the_gate_and_leaves_the_old_bundle(exported, bundle, monkeypatch):
    forward = llava.Body.forward
    monkeypatch.setattr(llava.Body, "forward", lambda self, pixels: forward(self, pixels.flip(1)))
    before = (bundle / "bundle.json").read_bytes()
    with pytest.raises(GateError, match="fp32 rows: mean_relative_error"):
        export_model(exported("llava-clip").checkpoint, bundle, force=True)
    assert (bundle / "bundle.json").read_bytes() == before
    assert list(bundle.parent.iterdir()) == [bundle]
