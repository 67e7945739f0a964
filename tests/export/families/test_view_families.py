"""LFM2-VL, MiniCPM-V and DeepSeek-OCR 2: their other settings, their refusals, and what tiles of another size need."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from own import logit_error, reference_rows
from support import pictures, relative_error
from tiny import views

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.export.families import minicpm_v
from visionbridge.export.processors.settings import with_overrides
from visionbridge.parity import verify
from visionbridge.runtime import load_features

(PHOTO,) = pictures((200, 150))


def minicpm_ocr(**images):
    if not hasattr(hf, "MiniCPMOcrConfig"):
        pytest.skip("this transformers has no MiniCPM-OCR")
    return views.minicpm("MiniCPMOcr", "4x", **images)


@pytest.mark.parametrize(
    "make", [minicpm_ocr, lambda: views.lfm2_vl(use_thumbnail=False)], ids=["minicpm_ocr", "no thumbnail"]
)
def test_other_models_and_settings_give_the_models_logits(make, tmp_path):
    model, processor = make()
    encoder = Encoder.load(export_model(model, tmp_path / "b", processor, (), engine=False).folder, "cpu")
    gates = {result.gate for result in encoder.manifest.parity}
    assert ("fp32 rows (video)" in gates) == (model.config.model_type == "minicpm_ocr")
    for image in PHOTO, *pictures((30, 20)):
        assert logit_error(encoder, model, model, processor, image) < 1e-4
    verify(tmp_path / "b", [PHOTO], "cpu", "fp32", model=model, processor=processor, page=tmp_path / "p.html").check()
    page = (tmp_path / "p.html").read_text()
    assert "The tiles" in page and ("The whole image" in page) == (model.config.model_type == "minicpm_ocr")


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("lfm2-vl", {"min_tiles": 1}, "min_tiles"),
        ("lfm2-vl", {"tile_size": 60}, "tile_size"),
        ("lfm2-vl", {"downsample_factor": 1}, "downsample_factor"),
        ("minicpm-v", {"downsample_mode": "4x"}, "downsample_mode"),
        ("deepseek-ocr2", {"tile_size": 64}, "tile_size"),
        ("deepseek-ocr2", {"size.height": 96}, "size"),
        ("deepseek-ocr2", {"max_patches": 3}, "sets max_patches itself"),
    ],
)
def test_a_processors_setting_that_is_not_implemented_is_refused(exported, tmp_path, name, overrides, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        export_model(exported(name).checkpoint, tmp_path / "b", processor_overrides=overrides)


def test_a_models_setting_that_is_not_implemented_is_refused(exported, tmp_path):
    family = exported("minicpm-v")
    model = copy.deepcopy(family.model)
    model.config.merger_times = 2
    with pytest.raises(VisionBridgeError, match="merger_times=2"):
        export_model(model, tmp_path / "b", family.processor)


def test_frames_stacked_into_one_picture_are_refused(exported):
    family = exported("minicpm-v")
    processor = copy.deepcopy(family.processor)
    processor.video_processor.stack_frames = 3
    with pytest.raises(VisionBridgeError, match="stack_frames=3"):
        minicpm_v.video(processor, family.model.config, minicpm_v.geometry(processor, family.model.config))


def test_verify_compares_frames_that_are_cut_into_slices(exported, tmp_path):
    video = Video(pictures(*[(130, 75)] * 5), timestamps=range(5))
    report = verify(
        exported("minicpm-v").bundle, [video], "cpu", "fp32", answers=True, max_new_tokens=4, page=tmp_path / "p.html"
    )
    report.check()
    assert "fp32 rows (video)" in {gate.gate for gate in report.variants[0].gates}
    assert report.variants[0].videos[0].grid != (0, 0)


def test_sizes_that_depend_on_the_text_in_an_image_are_refused(tmp_path):
    model, processor = minicpm_ocr(small_image_upsize="adaptive")
    with pytest.raises(VisionBridgeError, match="small_image_upsize"):
        export_model(model, tmp_path / "b", processor)


def test_a_thin_image_may_exceed_lfm2_vls_most_tokens_unless_it_has_tiles(exported):
    family, (alone, tiled) = exported("lfm2-vl"), pictures((900, 1), (2000, 16))
    encoder, expected = Encoder.load(family.bundle, "cpu"), reference_rows(family.model, family.processor, alone)
    assert len(expected) > 64 and relative_error(encoder.encode([alone])[0].embeddings, expected) < 1e-4
    with pytest.raises(RuntimeError):
        family.processor(text="<image>", images=[tiled])
    with pytest.raises(VisionBridgeError, match="too thin"):
        encoder.encode([tiled])


@torch.no_grad()
def test_minicpms_positions_are_the_models_at_every_length(exported):
    own = exported("minicpm-v").model.model.vision_tower.embeddings
    ours = minicpm_v.Positions(own, 1)
    for length in range(1, 1100):
        blank = torch.zeros(1, 3, own.patch_size, length * own.patch_size)
        expected = own(blank, torch.tensor([[1, length]]))[0] - own.patch_embedding.bias
        places = torch.stack([torch.zeros(length), torch.arange(length)], dim=1).int()
        assert (ours(places) - expected).abs().max() < 1e-5, length


@pytest.mark.parametrize(
    ("name", "budget", "setting"),
    [
        ("lfm2-vl", 330, {"max_tiles": 4}),
        ("lfm2-vl", 30, {"do_image_splitting": False, "max_image_tokens": 30}),
        ("minicpm-v", 125, {"max_slice_nums": 4}),
    ],
)
def test_resizing_gives_what_the_processor_gives_at_a_lower_setting(exported, name, budget, setting):
    family = exported(name)
    (features,) = Encoder.load(family.bundle, "cpu").encode([PHOTO], max_tokens=budget)
    expected = reference_rows(family.model, with_overrides(family.processor, setting), PHOTO)
    assert relative_error(features.embeddings, expected) < 1e-4


def test_each_view_is_pooled_by_itself_and_keeps_its_place(exported):
    encoder = Encoder.load(exported("minicpm-v").bundle, "cpu")
    (whole,) = encoder.encode([PHOTO])
    tiles = whole.grid[0] * whole.grid[1]
    (small,) = encoder.encode([PHOTO], max_tokens=tiles + 1, reduction="average")
    overview, rest = np.split(whole.embeddings, [len(whole.embeddings) - tiles * whole.tile_tokens])
    expected = np.vstack([overview.mean(0), rest.reshape(tiles, whole.tile_tokens, -1).mean(1)])
    assert (small.grid, small.tile_tokens) == (whole.grid, 1) and relative_error(small.embeddings, expected) < 1e-5
    with pytest.raises(VisionBridgeError, match=f"need at least {tiles + 1} tokens"):
        encoder.encode([PHOTO], max_tokens=tiles, reduction="average")


def test_a_file_keeps_the_tiles_tokens_and_a_prompt_needs_them(exported, run):
    family = exported("minicpm-v")
    assert run("encode", family.bundle, "photo.png", "--out", "a.safetensors", "--backend", "cpu").code == 0
    encoder, (stored,) = Encoder.load(family.bundle, "cpu"), load_features("a.safetensors").values()
    assert stored.tile_tokens == encoder.encode("photo.png")[0].tile_tokens > 0
    prompt = encoder.prompt(encoder.text.image_marker, [stored])
    for wrong in 0, len(stored.embeddings):
        with pytest.raises(VisionBridgeError, match="tile_tokens"):
            encoder.prompt(encoder.text.image_marker, [replace(stored, tile_tokens=wrong)])
    for given in prompt, prompt.input_ids:
        with pytest.raises(VisionBridgeError, match="Image 0"):
            other = replace(stored, tile_tokens=stored.tile_tokens - 1)
            encoder.stitch(given, [other], family.model.get_input_embeddings())
