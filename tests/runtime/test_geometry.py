"""Our tiles against transformers' processors."""

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from visionbridge import VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.bundle.rules import FixedSize
from visionbridge.export.families import idefics3
from visionbridge.export.items import tiles_of
from visionbridge.export.processors import fixed_size, has_lanczos
from visionbridge.export.reference import Calls, Reference
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.tiling import make_tiles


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
