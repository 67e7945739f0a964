"""Our tiles against transformers' processors."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from visionbridge import Encoder, VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.reference import Calls, Reference
from visionbridge.export.families import idefics3
from visionbridge.export.processors.settings import fixed_size, has_lanczos
from visionbridge.geometry import Area, BestFit, Box, ClosestRatio, Filled, FixedSize, Quarters, Tiles, plan_image
from visionbridge.runtime.media import resampling
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import follow, make_tiles


def tiled(longest, side=32, **settings):
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}}
    resample = Image.Resampling.LANCZOS if has_lanczos() else Image.Resampling.BICUBIC
    return transformers.Idefics3ImageProcessor(**sizes, resample=resample, **settings), idefics3.geometry


def fixed(name, size, crop=None, **settings):
    crop = {} if crop is None else {"crop_size": {"height": crop, "width": crop}}
    return getattr(transformers, f"{name}ImageProcessor")(size=size, **crop, **settings), fixed_size


PROCESSORS = {
    "tiles": tiled(128),
    "uneven tiles": tiled(75),
    "unsplit": tiled(128, do_image_splitting=False),
    "unresized": tiled(128, do_resize=False),
    "clip": fixed("CLIP", {"shortest_edge": 32}, 32),
    "larger than the crop": fixed("CLIP", {"shortest_edge": 37}, 32),
    "smaller than the crop": fixed("CLIP", {"shortest_edge": 27}, 32),
    "squared": fixed("Llava", {"shortest_edge": 32}, 32, do_pad=True),
    "siglip": fixed("Siglip", {"height": 32, "width": 48}),
    "bilinear": fixed("ViT", {"height": 32, "width": 32}),
    "pillow": (transformers.CLIPImageProcessorPil(size={"shortest_edge": 37}, crop_size=32), fixed_size),
}
EDGES = st.one_of(st.integers(1, 40), st.integers(1, 700))


def failures(processor, rule, image):
    reference = Reference(processor, None, rule(processor), Calls())
    ours = make_tiles(image, plan_image(rule(processor), *image.size))
    return compare_pixels([(ours, tiles_of(reference.items(image)))]).failures


@pytest.mark.parametrize("name", PROCESSORS)
@given(EDGES, EDGES)
@example(1, 1)
@example(313, 1)
@example(313, 3)
@example(1, 313)
def test_tiles_equal_the_processors_at_any_size(name, width, height):
    assert failures(*PROCESSORS[name], scene(width, height, 0)) == ()


@pytest.mark.parametrize("sample", [data.astronaut, data.page])
@pytest.mark.parametrize("setting", [tiled(2048, 512), tiled(5000, 364), fixed("CLIP", {"shortest_edge": 336}, 336)])
def test_a_photo_and_a_page_of_text_at_real_sizes(sample, setting):
    assert failures(*setting, Image.fromarray(sample()).convert("RGB")) == ()


def test_a_very_thin_image_is_not_enlarged_whole():
    thin = Image.new("RGB", (2_000_000, 1), (9, 8, 7))
    tiles = make_tiles(thin, plan_image(FixedSize((336, 336), "bicubic", 336), *thin.size))
    assert np.unique(tiles.reshape(-1, 3), axis=0).tolist() == [[9, 8, 7]]
    with pytest.raises(VisionBridgeError, match="too long"):
        plan_image(FixedSize((336, 336), "bicubic", 336, (0, 0, 0)), *thin.size)


@pytest.mark.parametrize("name", PROCESSORS)
@given(EDGES, EDGES)
@example(1, 1)
@example(1, 313)
@example(2000, 2)
def test_resampling_without_the_resizer_gives_the_same_tiles(name, width, height):
    processor, rule = PROCESSORS[name]
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    plan = plan_image(rule(processor), width, height)
    expected = make_tiles(image, plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampling, "resample", resampling.with_numpy)
        np.testing.assert_array_equal(make_tiles(image, plan), expected)


def test_the_runtime_needs_no_resizer(exported, tmp_path):
    tiled_bundle = exported("idefics3", "fp16").bundle
    program = """
import sys, numpy
sys.modules["cykooz_resizer"] = None
from visionbridge import Encoder
numpy.save(sys.argv[3], Encoder.load(sys.argv[1], "cpu").encode(sys.argv[2])[0].embeddings)
"""
    scene(333, 222, 0).save(tmp_path / "a.png")
    subprocess.run([sys.executable, "-c", program, tiled_bundle, tmp_path / "a.png", tmp_path / "a.npy"], check=True)
    (expected,) = Encoder.load(tiled_bundle, "cpu").encode(tmp_path / "a.png")
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected.embeddings, atol=1e-5)


class Sizes:
    """Follows a plan on an image's width and height alone, and keeps the most pixels that it made."""

    largest = 0

    def resample(self, size, span, axis, filter):
        return self._made((span.kept, size[1]) if axis == 0 else (size[0], span.kept))

    def pad(self, size, step):
        return self._made(step.size)

    def crop(self, size, box):
        return self._made((box[2] - box[0], box[3] - box[1]))

    def _made(self, size):
        self.largest = max(self.largest, math.prod(size))
        return size


REAL_RULES = {
    "Gemma 3": FixedSize((896, 896), "bilinear", (896, 896)),
    "LLaVA-1.5": FixedSize((336, 336), "bicubic", 336),
    "LLaVA-1.5, padded": FixedSize((336, 336), "bicubic", 336, (122, 116, 104)),
    "SmolVLM": Tiles((512, 512), "lanczos", 2048, 4096, True),
    "SmolVLM, not resized": Tiles((512, 512), "lanczos", None, 4096, True),
    "InternVL": ClosestRatio((448, 448), "bicubic", 1, 12),
    "LLaVA-NeXT": BestFit((336, 336), "bicubic", ((672, 336), (336, 672), (672, 672), (336, 1008), (1008, 336))),
    "Qwen2.5-VL": Area((28, 28), "bicubic", 3136, 12845056, 200),
    "Pixtral": Box((16, 16), "bicubic", (1024, 1024)),
    "Gemma 4": Filled((48, 48), "bicubic", 280),
    "Idefics2": Quarters((14, 14), "bilinear", 378, 980, True),
}


@pytest.mark.parametrize("name", REAL_RULES)
def test_no_plan_outgrows_the_kernels_or_its_image(name):
    edges = 1, 2, 30, 500, 16_000, 70_000, 300_000, 900_000, 4_000_000, 250_000_000
    for width, height in [(width, height) for width in edges for height in edges if width * height <= 250_000_000]:
        try:
            plan = plan_image(REAL_RULES[name], width, height)
        except VisionBridgeError as error:
            assert f"{width} x {height} image is too" in str(error)
            continue
        sizes = Sizes()
        follow(
            dataclasses.replace(plan, steps=tuple(s for s in plan.steps if s not in plan.cuts)),
            (width, height),
            sizes,
            None,
        )
        assert 3 * max(sizes.largest, math.prod(plan.shape) // 3) < 2**31 - 256
        if "padded" not in name:
            assert sizes.largest <= max(64_000_000, 4 * width * height, 4 * math.prod(plan.shape) // 3)


@pytest.mark.parametrize("name", REAL_RULES)
def test_large_photos_and_long_screenshots_are_within_the_bounds(name):
    for size in (16320, 12240), (12240, 16320), (390, 20_000), (1080, 100_000 if "padded" not in name else 20_000):
        assert plan_image(REAL_RULES[name], *size).tiles
