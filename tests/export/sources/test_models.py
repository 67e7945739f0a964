import shutil
import weakref

import onnx_ir as ir
import pytest
import torch
from own import reference_rows
from published import edit_json, save
from support import pictures, relative_error
from tiny import ENCODER, HIDDEN, MODELS

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.bundle.folder import Bundle
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.export import export_model, pipeline
from visionbridge.export.families import find_family, llava, model_types

(IMAGE,) = pictures((70, 50))


def error_of(bundle, model, processor):
    ours = Encoder.load(bundle.folder, "cpu").encode([IMAGE])[0].embeddings
    return relative_error(ours, reference_rows(model, processor, IMAGE))


def export(source, tmp_path, *arguments, **options):
    return export_model(source, tmp_path / "out", *arguments, precision=[], engine=False, **options)


@pytest.fixture
def checkpoint(tiled, tmp_path):
    return shutil.copytree(tiled.checkpoint, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("kind", "layer", "strategy", "rows", "layers"),
    [("clip", -1, "full", 17, 3), ("clip", [0, -3], "default", 16, 1), ("siglip", -2, "default", 15, 2)],
)
def test_feature_layers_and_strategies(kind, layer, strategy, rows, layers, tmp_path):
    model, processor = random_models.llava(ENCODER, HIDDEN, kind, layer, strategy)
    bundle = export(model, tmp_path, processor)
    assert error_of(bundle, model, processor) < 1e-4
    assert bundle.manifest.embeddings_per_item == rows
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


@pytest.mark.parametrize("name", ["idefics2", "gemma4", "blip2-opt"])
def test_a_loaded_model_with_eager_attention_is_traced_with_fused_attention(name, tmp_path):
    model, processor = MODELS[name]()
    model.set_attn_implementation("eager")
    operators = {node.op_type for node in ir.load(export(model, tmp_path, processor).folder / "fp32.onnx").graph}
    assert "Attention" in operators and "Softmax" not in operators


def test_a_checkpoints_own_code_is_never_run_unasked(checkpoint, tmp_path):
    (checkpoint / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"processor_class": "Custom", "auto_map": {"AutoProcessor": "custom.Custom"}}
    edit_json(checkpoint / "processor_config.json", lambda settings: settings.update(custom))
    edit_json(checkpoint / "config.json", lambda c: c.update(auto_map={"AutoConfig": "custom.Custom"}))
    with pytest.raises(VisionBridgeError, match="--trust-remote-code"):
        export(checkpoint, tmp_path)
    edit_json(checkpoint / "config.json", lambda c: c.update(model_type="custom"))
    with pytest.raises(VisionBridgeError, match=r"'custom' is not supported.*docs/families.md.*--encoder"):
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


def test_a_processor_that_miscounts_the_class_token_fails_the_gate_which_shows_both_prompts(tmp_path):
    model, processor = MODELS["llava-clip"]()
    processor.num_additional_image_tokens = 0
    with pytest.raises(GateError, match="16 rows") as failure:
        export(model, tmp_path, processor)
    assert "differ at index 22: ours are ['<image>' x 16, 'w', 'h'," in str(failure.value)
    assert "the processor's ['<image>' x 15, 'w', 'h'," in str(failure.value)


def test_a_wrong_wrapper_fails_the_gate_and_leaves_the_old_bundle(exported, bundle, monkeypatch):
    forward = llava.Body.forward
    monkeypatch.setattr(llava.Body, "forward", lambda self, pixels: forward(self, pixels.flip(1)))
    before = (bundle / "bundle.json").read_bytes()
    with pytest.raises(GateError, match="fp32 rows: mean_relative_error"):
        export_model(exported("llava-clip").checkpoint, bundle, force=True)
    assert (bundle / "bundle.json").read_bytes() == before
    assert list(bundle.parent.iterdir()) == [bundle]


def test_pytorchs_weights_are_freed_before_other_precisions_are_made(tiled, tmp_path, monkeypatch):
    weights, trace, add_variants = [], pipeline.trace, pipeline._add_variants

    def watched_trace(module, *arguments):
        weights.extend(map(weakref.ref, module.parameters()))
        return trace(module, *arguments)

    def checked(*arguments):
        assert weights and all(weight() is None for weight in weights)
        return add_variants(*arguments)

    monkeypatch.setattr(pipeline, "trace", watched_trace)
    monkeypatch.setattr(pipeline, "_add_variants", checked)
    export_model(tiled.checkpoint, tmp_path / "bundle", engine=False)


def test_an_unsupported_type_is_told_of_a_few_similar_ones():
    with pytest.raises(VisionBridgeError, match=r"Similar types that are: [^.]*qwen3_vl") as raised:
        find_family("qwen3_vla")
    assert sum(f" {name}" in str(raised.value) for name in model_types()) <= 4


def test_fine_tunes_with_one_tower_and_one_folder_name_each_find_their_own_llm(tmp_path):
    model, processor = MODELS["llava-clip"]()
    for run in "ab":
        model.model.language_model.layers[0].mlp.up_proj.weight.data *= 2
        export_model(
            save("llava-clip", model, processor, tmp_path / run / "final"),
            tmp_path / run / "out",
            None,
            "fp32",
            engine=False,
        )
    (tmp_path / "a/out").rename(tmp_path / "moved")
    for folder, source in ("moved", "a/final"), ("b/out", "b/final"):
        assert Checkpoint.of(Bundle.open(tmp_path / folder), None, "--llm").location == str(tmp_path / source)
    copy = Bundle.open(shutil.copytree(tmp_path / "moved", tmp_path / "copy", copy_function=shutil.copyfile))
    with pytest.raises(VisionBridgeError, match=r"may be any of .*a/final, .*b/final\. Name it with --llm"):
        Checkpoint.of(copy, None, "--llm")
