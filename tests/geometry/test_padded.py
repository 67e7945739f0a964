"""The `padded` rule, against its models' processors with the real checkpoints' settings."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from visionbridge import VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families import glm5_next, kimi_k25
from visionbridge.geometry import Padded, plan_image
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import make_tiles

RANDOM = np.random.default_rng(0)
SIZES = [(1, 1), (100_000, 1), (1, 100_000), (7168, 461), (1805, 1805), (112, 112), (111, 112), (16320, 12240)]
SIZES += [
    pair
    for most in ([150, 150], [40, 20_000], [20_000, 900], [6000, 6000])
    for pair in RANDOM.integers(1, most, (300, 2)).tolist()
]
MODELS = {"Glm5Next": glm5_next.FAMILY, "Kimi_K25": kimi_k25.FAMILY}


def rule_and_processor(name, **settings):
    images = getattr(transformers, f"{name}ImageProcessor")(**settings)
    config = getattr(transformers, f"{name}Config")()
    return MODELS[name].geometry(SimpleNamespace(image_processor=images), config), images


@pytest.mark.parametrize("name", MODELS)
def test_every_size_gets_the_processors_number_of_patches(name):
    rule, images = rule_and_processor(name)
    for width, height in SIZES:
        patches = images.get_number_of_image_patches(height, width, {})
        assert 4 * plan_image(rule, width, height).tiles == patches <= 4 * rule.most_patches(), (width, height)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [(3, 5), (111, 97), (641, 480), (9000, 31), (2480, 3508)])
def test_the_pixels_and_their_padding_are_the_processors(name, size):
    (rule, images), image = rule_and_processor(name), scene(*size, 0)
    theirs = tiles_of(Reference(images, None, rule, MODELS[name]).items(image))
    assert compare_pixels([(make_tiles(image, plan_image(rule, *size)), theirs)]).failures == ()


def test_glms_frames_are_sized_as_its_processor_sizes_them():
    videos = transformers.Glm5NextVideoProcessor()
    bounds = videos.min_image_tokens, videos.max_image_tokens
    rule = Padded((28, 28), "bicubic", bounds[1] * 28**2, bounds[0] * 28**2, frames=2, whole_clip=True)
    for count in 1, 2, 3, 5, 401, 2048:
        for width, height in (1920, 1080), (9, 7), (60, 45), (308, 548):
            frames = torch.empty(1, count, 3, height, width, device="meta")
            shape = videos.resize(frames, videos.resample, 28, 2, *bounds).shape[-2:]
            assert rule.plan_frame(width, height, count).grid == (shape[0] // 28, shape[1] // 28)


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("Glm5Next", {"patch_expand_factor": 2}, "patch_expand_factor=2"),
        ("Glm5Next", {"max_image_tokens": 0}, "positive whole numbers"),
        ("Glm5Next", {"size": {"longest_edge": 1003520}}, "Set min_image_tokens and max_image_tokens"),
        ("Kimi_K25", {"do_resize": False}, "do_resize=False"),
        ("Kimi_K25", {"merge_size": 4}, "merge_size=4"),
    ],
)
def test_a_setting_that_the_rule_would_ignore_is_refused(name, setting, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        rule_and_processor(name, **setting)
