"""The variants of the `area` rule, against their models' processors with the real checkpoints' settings."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from visionbridge import VisionBridgeError
from visionbridge.export.families import glm4v, paddleocr_vl

RANDOM = np.random.default_rng(0)
SIZES = [(1, 1), (5600, 28), (5601, 28), (200, 1), (201, 1), (27, 5400), (6000, 4000), (42, 70), (2480, 3508)]
SIZES += [
    pair
    for most in ([40, 40], [40, 6000], [6000, 40], [6000, 6000])
    for pair in RANDOM.integers(1, most, (400, 2)).tolist()
]
GLM = {"size": {"shortest_edge": 12544, "longest_edge": 9633792}}
MODELS = {
    "GLM-OCR": (glm4v, "GlmOcr", "Glm46V", GLM),
    "GLM-4.1V": (glm4v, "Glm4v", "Glm4v", GLM),
    "GLM-GA": (glm4v, "Glmga", "Glmga", {}),
    "PaddleOCR-VL": (paddleocr_vl, "PaddleOCRVL", "PaddleOCRVL", {"min_pixels": 147384, "max_pixels": 2822400}),
}


def rule_and_processor(name, **changes):
    family, config, processing, settings = MODELS[name]
    images = getattr(transformers, f"{processing}ImageProcessor")(**settings | changes)
    return family.geometry(SimpleNamespace(image_processor=images), getattr(transformers, f"{config}Config")()), images


@pytest.mark.parametrize("name", MODELS)
def test_every_size_gets_the_processors_number_of_patches(name):
    rule, images = rule_and_processor(name)
    for width, height in SIZES:
        try:
            patches = images.get_number_of_image_patches(height, width, {})
        except ValueError:
            with pytest.raises(VisionBridgeError, match=f"{width} x {height} image is too thin"):
                rule.plan(width, height)
        else:
            assert 4 * rule.plan(width, height).tiles == patches <= 4 * rule.most_patches(), (width, height)


def test_glms_frames_are_sized_as_its_processor_sizes_them():
    rule, images = rule_and_processor("GLM-4.1V")
    videos, tokenizer = (
        transformers.Glm4vVideoProcessor(),
        SimpleNamespace(encode=lambda *_, **__: [5, 5], unk_token_id=0),
    )
    processor = SimpleNamespace(
        image_processor=images, video_processor=videos, tokenizer=tokenizer, image_token="<i>", video_token="<v>"
    )
    frame = glm4v.video(processor, transformers.Glm4vConfig(), rule).settings.geometry
    for count, width, height in (2, 1920, 1080), (41, 1920, 1080), (600, 640, 360), (3, 9, 7), (200, 27, 548):
        frames = torch.empty(1, count, 3, height, width, device="meta")
        shape = videos.resize(frames, videos.size, videos.resample, 28, 2).shape[-2:]
        assert frame.plan_frame(width, height, count).grid == (shape[0] // 28, shape[1] // 28)


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("GLM-OCR", {"do_resize": False}, "do_resize=False"),
        ("GLM-OCR", {"temporal_patch_size": 1}, "temporal_patch_size=1"),
        ("GLM-OCR", {"size": {"shortest_edge": 12544, "longest_edge": 1000001}}, "must be even"),
        ("GLM-GA", {"patch_expand_factor": 4}, "patch_expand_factor=4"),
        ("PaddleOCR-VL", {"temporal_patch_size": 2}, "temporal_patch_size=2"),
        ("PaddleOCR-VL", {"merge_size": 1}, "merge_size=1"),
    ],
)
def test_a_setting_that_the_rule_would_ignore_is_refused(name, setting, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        rule_and_processor(name, **setting)
