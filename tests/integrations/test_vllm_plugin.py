"""The vLLM plugin, in a stand-in for vLLM, against each model's own embeddings."""

import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Namespace

import clips
import msgspec
import numpy as np
import published
import pytest
import torch
from own import reference_rows
from PIL import Image
from support import pictures, relative_error
from tiny import MODELS, RECIPES, qwen4, views
from transformers import CONFIG_MAPPING
from videos import VIDEO_FAMILIES, own_video_inputs
from vllm_stand_in import (
    LANGUAGE,
    Factories,
    Processor,
    StockModel,
    Vllm,
    VLLMValidationError,
    lighton_inputs,
    stock_class,
)

from visionbridge import GateError, VisionBridgeError
from visionbridge.checkpoints.image_features import features_from, image_features, joined
from visionbridge.errors import UnavailableError
from visionbridge.export import export_model
from visionbridge.integrations.vllm_plugin import families, startup
from visionbridge.integrations.vllm_plugin.layouts import tiles
from visionbridge.integrations.vllm_plugin.layouts.pictures import qwen, qwen_videos
from visionbridge.integrations.vllm_plugin.settings import Settings

IN_VLLM = [
    *("idefics3", "smolvlm", "llava-clip", "llava-siglip", "llava-next", "llava-onevision", "internvl", "qianfan-ocr"),
    *("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "qwen4-exp", "qwen2.5-omni", "qwen3-omni"),
    *("glm-ocr", "glm-4.1v", "glm-5", "paddleocr-vl", "mistral3", "pixtral", "lighton-ocr", "lfm2-vl", "minicpm-v"),
    *("gemma3", "gemma3n", "gemma4", "gemma4-unified", "paligemma", "colpali", "blip2-opt", "cohere2-vision", "llama4"),
]
IN_VLLM = [name for name in IN_VLLM if name in RECIPES]  # an earlier transformers lacks some
# The first and the third share a grid, and so a batch. The blank one has equal tiles.
IMAGES = [*pictures((90, 60), (40, 100), (90, 60)), Image.new("RGB", (60, 64), "white")]


@pytest.fixture
def vllm(monkeypatch):
    return Vllm(monkeypatch)


@torch.no_grad()
def own_embeddings(family, image):
    config = family.model.config
    if config.model_type == "lighton_ocr":
        return joined(image_features(family.model.model, lighton_inputs(family.model, family.processor, image))).numpy()
    layers = 1 + len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
    return np.hstack(np.split(reference_rows(family.model, family.processor, image), layers))


def tuned(name, family, folder, part):
    """The family's checkpoint, with a small change to the last matrix of one part."""
    model, processor = MODELS[name]()
    *_, weight = (x for key, x in model.named_parameters() if part in key and x.ndim == 2)
    weight.data[0] *= 1.02
    return replace(family, model=model, checkpoint=published.save(name, model, processor, folder))


@pytest.mark.parametrize("name", IN_VLLM)
def test_each_family_gets_its_own_embeddings_from_normalized_and_from_8_bit_pixels(name, exported, monkeypatch):
    family = exported(name)
    # vLLM assumes a bound of 9 tiles, as in the real OneVision checkpoints. The tiny one has 4.
    bounded = replace(
        families.FAMILIES["LlavaOnevisionForConditionalGeneration"], read=partial(tiles.any_resolution, 4)
    )
    monkeypatch.setitem(families.FAMILIES, "LlavaOnevisionForConditionalGeneration", bounded)
    images = [*IMAGES, *pictures((200, 130))] if name == "lfm2-vl" else IMAGES  # which it cuts into tiles
    expected = [own_embeddings(family, image) for image in images]
    # vLLM never leaves Llama 4's pixels in 8 bits. The comparison at start-up is made once.
    for raw, compares in [(False, "1")] if name == "llama4" else [(False, "0"), (True, "1")]:
        vllm, limits = Vllm(monkeypatch), {} if RECIPES[name].video else {"video": 0}
        vllm.start(family, settings={"media.mm_device_do_normalize": raw, "limits": limits}, compare_tower=compares)
        for ours, theirs in zip(vllm.embed(images), expected, strict=True):
            assert relative_error(ours.numpy(), theirs) < 1e-4
    left = {name for name, _ in vllm.model.named_parameters() if not set(name.split(".")) & {*LANGUAGE}}
    assert all(name.startswith(("image_newline", "query_tokens", "audio_tower", "embed_audio")) for name in left)


@pytest.mark.parametrize("name", [name for name in VIDEO_FAMILIES if name in IN_VLLM and name != "smolvlm"])
@torch.no_grad()
def test_videos_of_different_lengths_and_sizes_get_the_model_s_own_embeddings(vllm, exported, name):
    family, videos = exported(name), [np.stack(clips.moving(5)), np.stack(clips.moving(2, (48, 80)))]
    vllm.start(family, compare_tower="0")
    for ours, frames in zip(vllm.embed_videos(videos), videos, strict=True):
        if name == "minicpm-v":  # vLLM cuts a frame as it does an image
            assert relative_error(ours.numpy(), np.vstack([own_embeddings(family, frame) for frame in frames])) < 1e-4
            continue
        inputs, model = own_video_inputs(family.processor, frames), family.model.base_model
        own = image_features(model, inputs) if name == "internvl" else features_from(model.get_video_features, inputs)
        expected = joined(own)
        if name == "llava-onevision" and len(expected) < len(ours):
            expected = torch.cat([expected, model.image_newline[None]])
        assert relative_error(torch.cat(ours.split(expected.shape[1], dim=1)).numpy(), expected.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("cosmos3_omni", qwen4.cosmos3),
        ("qwen4_moe", partial(qwen4.qwen4, "Qwen4Moe")),
        ("minicpm_ocr", partial(views.minicpm, "MiniCPMOcr", "4x", small_image_upsize="always")),
    ],
)
def test_a_relative_with_another_class_or_type_in_vllm_gets_its_own_embeddings(vllm, tiled, tmp_path, kind, build):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    model, processor = build()
    for part in model, processor:
        part.save_pretrained(tmp_path / kind)
    export_model(tmp_path / kind, tmp_path / "bundle", precision="fp32", engine=False)
    family = replace(tiled, model=model, processor=processor, checkpoint=tmp_path / kind, bundle=tmp_path / "bundle")
    vllm.start(family)  # which compares a clip too
    assert relative_error(vllm.embed(IMAGES[:1])[0].numpy(), own_embeddings(family, IMAGES[0])) < 1e-4


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:3:2]], ids=["in a list", "stacked"])
def test_paddleocr_s_images_are_read_as_vllm_0_32_keeps_them_apart(vllm, exported, images):
    family = exported("paddleocr-vl")
    vllm.start(family, settings={"model.is_old": True})
    for ours, image in zip(vllm.embed(images), images, strict=True):
        assert relative_error(ours.numpy(), own_embeddings(family, image)) < 1e-4


def test_paddleocr_is_compared_as_vllm_runs_it_and_not_as_an_earlier_transformers_does(vllm, exported, monkeypatch):
    family = exported("paddleocr-vl")
    vision = family.model.model.visual.vision_model
    embeddings, build = type(vision.embeddings), type(vision.embeddings).__init__

    def with_aligned_corners(self, config):
        build(self, config)
        self.interpolation_align_corners = True

    monkeypatch.setattr(embeddings, "__init__", with_aligned_corners)
    vllm.start(family)
    name = type(family.model).__name__
    monkeypatch.setitem(families.FAMILIES, name, replace(families.FAMILIES[name], features=None))
    with pytest.raises(GateError, match="does not match"):
        Vllm(monkeypatch).start(family)


@pytest.mark.parametrize("name", ["lfm2-vl", "llama4"])
def test_padding_and_rounding_do_not_hide_another_normalization(vllm, exported, name):
    settings = {"media.mm_processor_kwargs": {"image_mean": (0.49, 0.5, 0.5)}}
    with pytest.raises(VisionBridgeError, match="do not have the normalization"):
        vllm.start(exported(name), settings=settings, compare_tower="0")


def test_an_image_that_no_engine_could_take_gets_an_error_and_never_reaches_the_tower(vllm, exported):
    vllm.start(exported("lfm2-vl"), compare_tower="0")
    assert len(vllm.embed([Image.new("RGB", (1000, 1))])[0])
    with pytest.raises(VLLMValidationError, match="A 1 x 1001 image is too thin"):
        vllm.processor("", [IMAGES[0], Image.new("RGB", (1, 1001))])


def test_llama4_s_loader_never_sees_the_tower_s_weights(vllm, exported):
    model = vllm.start(exported("llama4"), compare_tower="0")
    weights = [("vision_model.class_embedding", torch.ones(32)), ("language_model.bias", torch.ones(1))]
    assert model.load_weights(iter(weights)) == {"language_model.bias"}
    with pytest.raises(VisionBridgeError, match="cannot be updated"):
        model.load_weights(iter(weights))


def test_video_that_the_bundle_would_get_wrong_stops_the_server_unless_video_is_off(monkeypatch, exported):
    family, off = exported("qwen2-vl"), {"limits": {"video": 0}}
    shifted = {"media.mm_processor_kwargs": {"videos_kwargs": {"image_mean": (0.3, 0.5, 0.5)}}}
    with pytest.raises(VisionBridgeError, match="video pixels do not have the normalization"):
        Vllm(monkeypatch).start(family, settings=shifted)
    Vllm(monkeypatch).start(family, settings=shifted | off, compare_tower="0")

    def backwards(fields, config):
        return [[(plan, pair.flip(0)) for plan, pair in video] for video in qwen_videos(fields, config)]

    for read, cause in (backwards, "does not match .* on a sample video"), (None, "form that the plugin lacks"):
        monkeypatch.setitem(families.FAMILIES, type(family.model).__name__, replace(families._QWEN, read_videos=read))
        with pytest.raises(VisionBridgeError, match=cause):
            Vllm(monkeypatch).start(family)


def test_a_bundle_with_no_video_serves_only_if_video_is_off(monkeypatch, exported):
    family = exported("qwen2-vl")
    encoder = startup.Encoder.load(family.bundle, "cpu")
    msgspec.structs.force_setattr(encoder.manifest, "video", None)
    monkeypatch.setattr(startup, "load_encoder", lambda *arguments: encoder)
    with pytest.raises(VisionBridgeError, match=r"export it again.*--limit-mm-per-prompt"):
        Vllm(monkeypatch).start(family)
    Vllm(monkeypatch).start(family, settings={"limits": {"video": 0}}, compare_tower="0")


def test_a_precision_with_no_variant_of_its_own_is_compared(vllm, exported, monkeypatch, caplog):
    family = exported("llava-clip")
    encoder = startup.Encoder.load(family.bundle, "cpu", "fp32")
    msgspec.structs.force_setattr(encoder.manifest, "variants", {})
    monkeypatch.setattr(startup, "load_encoder", lambda *arguments: encoder)
    caplog.set_level("INFO", "vllm.visionbridge")
    vllm.start(family)
    assert "mean cosine of 1.000000" in caplog.text


def test_onevision_has_as_many_embeddings_as_vllm_assumes_and_not_as_its_config_says(vllm, exported):
    family, (image,) = exported("llava-onevision"), pictures((96, 96))
    vllm.start(family)
    assert len(vllm.embed([image])[0]) == 16 + 12 * 13 > len(own_embeddings(family, image))


@pytest.mark.parametrize("name", ["gemma3", "qwen2.5-vl"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_gets_embeddings_in_its_dtype(vllm, exported, name, dtype):
    family = exported(name)
    vllm.start(family, settings={"model.dtype": dtype})
    (ours,) = vllm.embed(IMAGES[:1])
    assert ours.dtype == dtype
    assert relative_error(ours.float().numpy(), own_embeddings(family, IMAGES[0])) < torch.finfo(dtype).eps


def test_unset_it_imports_nothing_and_the_entry_point_names_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"]["vllm.general_plugins"]["visionbridge"].split(":")
    code = f"import sys, {module} as m; m.{function}(); print(*sys.modules)"
    environment = os.environ | {"VISIONBRIDGE_BUNDLE": ""}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert not {"numpy", "torch", "PIL", "msgspec", f"{module}.hooks"} & set(loaded)


def test_the_tower_s_weights_are_dropped_once_and_an_update_is_refused(vllm, exported):
    visual = vllm.start(exported("qwen2.5-vl")).visual
    assert visual.spatial_merge_size == 2 and visual.merger.ln_q.weight.is_meta
    assert visual.load_weights(iter([("merger.ln_q.weight", torch.ones(2))])) == set()
    with pytest.raises(VisionBridgeError, match="cannot be updated"):
        visual.load_weights(iter([("merger.ln_q.weight", torch.zeros(2))]))
    parts = [torch.ones(2) for _ in "qkv"]
    for part, shard in zip(parts, "qkv", strict=True):
        part.shard_id = shard
    assert visual.load_weights(("qkv_proj.weight", part) for part in parts) == set()
    with pytest.raises(VisionBridgeError, match="called its own tower"):
        visual(torch.ones(1))


def test_other_inputs_stay_vllm_s_and_the_compile_cache_is_apart(vllm, tiled):
    assert vllm.start(tiled).embed_multimodal(image_embeds=torch.ones(1, 4, 48)) == "vLLM's own"
    assert vllm.config.additional_config["visionbridge"]["bundle"] == str(tiled.bundle)


def test_a_request_cannot_change_the_processor_s_settings(vllm, tiled):
    vllm.start(tiled, settings={"media.mm_processor_kwargs": {"do_image_splitting": False}})
    assert len(vllm.embed(IMAGES[:1])[0]) == 4
    vllm.processor("", IMAGES, do_image_splitting=False)
    with pytest.raises(VLLMValidationError, match="cannot set do_normalize"):
        vllm.processor("", IMAGES, do_normalize=False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"limits": {"image": 0}}, "Images are turned off"),
        ({"media.is_multimodal_pruning_enabled": lambda: True}, "video-pruning-rate"),
        ({"compilation_config.cudagraph_mm_encoder": True}, "cudagraph_mm_encoder"),
        ({"lora_config": Namespace(enable_tower_connector_lora=True)}, "LoRA"),
        ({"weight_transfer_config": Namespace()}, "weight-transfer-config"),
        ({"ec_transfer_config": Namespace(is_ec_consumer=True, is_ec_producer=False)}, "ec_consumer"),
        ({"parallel_config.use_ray": True}, "Ray"),
        ({"parallel_config.data_parallel_backend": "ray"}, "Ray"),
        (
            {"model.stock_class": stock_class("TransformersMultiModalForCausalLM")},
            "cannot replace.*transformers backend",
        ),
        ({"model.stock_class": stock_class("InternVLChatModel")}, "checkpoint's own code.*-hf"),
        ({"model.stock_class": stock_class("KimiK25ForConditionalGeneration")}, "checkpoint's own code"),
        ({"model.stock_class": stock_class("DeepseekOCR2ForCausalLM")}, "DeepSeek's own config"),
        ({"model.stock_class": stock_class("Idefics3ForConditionalGeneration", "another.plugin")}, "another.plugin"),
        ({"media.mm_processor_kwargs": {"image_mean": (0.45, 0.5, 0.5)}}, "normalization"),
        ({"media.mm_processor_kwargs": {"do_normalize": False}, "model.dtype": torch.bfloat16}, "normalization"),
        ({"media.mm_processor_kwargs": {"max_image_size": {"longest_edge": 48}}}, r"shape \[\d+, 48, 48, 3\]"),
        ({"model.hf_overrides": {"vision_config": {"layer_norm_eps": 0.1}}}, "does not match"),
        ({"model.hf_overrides": lambda config: config}, "cannot be compared.*COMPARE_TOWER=0"),
    ],
)
def test_a_setting_that_would_bypass_the_tower_or_make_it_wrong_stops_the_server(vllm, tiled, settings, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        vllm.start(tiled, settings=settings)


def test_the_rust_frontend_stops_the_server(vllm, tiled, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(VisionBridgeError, match="Rust frontend"):
        vllm.start(tiled)


def test_a_model_that_needs_the_rust_frontend_stops_the_server(vllm, tiled):
    factories = Factories(type("Profiling", (Processor,), {"requires_rust_frontend": True}))
    stock = stock_class("Glm5NextForConditionalGeneration", _processor_factory=factories)
    with pytest.raises(VisionBridgeError, match="only in its Rust frontend"):
        vllm.start(tiled, settings={"model.stock_class": stock})


def test_lora_on_the_llm_and_an_encoder_server_are_allowed(vllm, tiled):
    lora, producer = Namespace(enable_tower_connector_lora=False), Namespace(is_ec_consumer=True, is_ec_producer=True)
    vllm.start(tiled, settings={"lora_config": lora, "ec_transfer_config": producer})
    assert relative_error(vllm.embed(IMAGES[:1])[0].numpy(), own_embeddings(tiled, IMAGES[0])) < 1e-4


@pytest.mark.parametrize(
    ("served", "bundled", "cause"),
    [
        ("gemma3", "llava-clip", "is of a llava model"),
        ("llava-clip", "pixtral", "made tiles of the shape"),
        ("llava-clip", "llava-siglip", "does not match"),
    ],
)
def test_another_model_s_bundle_stops_the_server(vllm, exported, served, bundled, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        vllm.start(exported(served), exported(bundled).bundle)


def test_another_width_stops_the_server_even_with_no_comparison(vllm, tiled):
    config = type(tiled.model.config).from_dict(tiled.model.config.to_dict())
    config.text_config.hidden_size = 96
    with pytest.raises(VisionBridgeError, match=r"of width 48, and vLLM expects \d+ of width 96"):
        vllm.start(tiled, settings={"model.hf_config": config}, compare_tower="0")


def test_a_fine_tune_passes_only_if_it_left_the_tower_alone(monkeypatch, exported, tmp_path):
    family = exported("smolvlm")
    Vllm(monkeypatch).start(tuned("smolvlm", family, tmp_path / "llm", "text_model"))
    changed = tuned("smolvlm", family, tmp_path / "tower", "vision_model")
    with pytest.raises(GateError, match="does not match the tower"):
        Vllm(monkeypatch).start(changed)
    Vllm(monkeypatch).start(changed, compare_tower="0")


def test_the_reference_runs_in_a_process_of_its_own(monkeypatch, tiled, caplog):
    caplog.set_level("INFO", "vllm.visionbridge")
    Vllm(monkeypatch, in_subprocess=True).start(tiled)
    assert "mean cosine of 1.000000" in caplog.text


def test_a_vllm_whose_hooks_have_moved_stops_with_its_version(monkeypatch, tiled):
    moved = r"vLLM 9\.9 is not as the visionbridge plugin expects.*"
    vllm = Vllm(monkeypatch)
    del vllm.registry.resolve_model_cls
    with pytest.raises(UnavailableError, match=moved + "resolve_model_cls"):
        vllm.start(tiled)
    monkeypatch.setitem(families.FAMILIES, name := type(tiled.model).__name__, families.Family(qwen))
    with pytest.raises(UnavailableError, match=moved):
        Vllm(monkeypatch).start(tiled)
    monkeypatch.delattr(StockModel, "embed_multimodal")
    with pytest.raises(UnavailableError, match=moved + f"{name} has no embed_multimodal"):
        Vllm(monkeypatch).start(tiled)


def test_a_later_stage_of_a_pipeline_loads_no_bundle(vllm, tiled, tmp_path):
    vllm.is_first_stage = False
    assert not hasattr(vllm.start(tiled, tmp_path / "absent"), "visionbridge_tower")


def test_the_variables_choose_the_backend_and_the_precision(monkeypatch, exported):
    family = exported("idefics3")
    encoder = Vllm(monkeypatch).start(family, backend="cpu", precision="int8").visionbridge_tower.encoder
    assert (encoder.backend, encoder.precision) == ("cpu", "int8")
    with pytest.raises(VisionBridgeError, match="Unknown backend 'fast'"):
        Vllm(monkeypatch).start(family, backend="fast")
    with pytest.raises(VisionBridgeError, match="must be 0 or 1"):
        Vllm(monkeypatch).start(family, compare_tower="no")


def test_a_server_on_a_gpu_does_not_fall_back_to_the_cpu_unasked(tiled, monkeypatch):
    on_cpu = startup.Encoder.load(tiled.bundle, "cpu")
    monkeypatch.setattr(startup.Encoder, "load", lambda *arguments, **options: on_cpu)
    with pytest.raises(UnavailableError, match="no GPU backend"):
        startup.load_encoder(Settings("any"), torch.device("cuda", 0))
    assert startup.load_encoder(Settings("any", "cpu"), torch.device("cuda", 0)) is on_cpu
