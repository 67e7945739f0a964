"""The rules that choose a grid of tiles, against transformers' processors at their real sizes."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families import cohere2_vision, granite_docling, llama4
from visionbridge.geometry import plan_image
from visionbridge.geometry.plans import Resize
from visionbridge.runtime.media.tiling import make_tiles

RANDOM = np.random.default_rng(0)
SIZES = [(1, 1), (313, 1), (1, 9000), (336, 336), (337, 336), (672, 336), (512, 1024), (1344, 1344), (2480, 3508)]
SIZES += [tuple(pair) for longest in (400, 2000, 9000) for pair in RANDOM.integers(1, longest, (300, 2)).tolist()]
SPREADS = {"dense_max_patches": 48, "dense_min_aspect": 1.2, "dense_max_aspect": 1.8, "dense_max_scale": 0.6}
FAMILIES = {"Cohere2Vision": cohere2_vision, "GraniteDocling": granite_docling, "Llama4": llama4}


def processor_of(name, **settings):
    if not hasattr(transformers, f"{name}ImageProcessor"):
        pytest.skip(f"this release of transformers has no {name}")
    return getattr(transformers, f"{name}ImageProcessor")(**settings)


def grid_of(rule, size):
    return max(plan_image(rule, *size).grid, (1, 1))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_patches": 4},
        {"crop_to_patches": False, **SPREADS},
        SPREADS,
        *({**SPREADS, name: 0.0} for name in ("dense_min_aspect", "dense_max_aspect", "dense_max_scale")),
        {**SPREADS, "dense_min_aspect": 0.0, "dense_max_scale": 0.0},
    ],
)
def test_granite_doclings_grids(settings):
    images = processor_of("GraniteDocling", **settings)
    rule = granite_docling.geometry(images)
    assert [grid_of(rule, size) for size in SIZES] == [images.get_tile_grid(*size[::-1]) for size in SIZES]


def test_command_a_visions_grids():
    from transformers.models.cohere2_vision.image_processing_cohere2_vision import get_optimal_tiled_canvas

    rule = cohere2_vision.geometry(processor_of("Cohere2Vision"))
    expected = [get_optimal_tiled_canvas(size[::-1], (512, 512), 1, 12)[::-1] for size in SIZES]
    assert [grid_of(rule, size) for size in SIZES] == expected


def test_llama_4s_grids_and_the_size_within_them(monkeypatch):
    class Resized(Exception):
        pass

    def stop(_, size, **settings):
        raise Resized(int(size.width), int(size.height))

    from transformers.models.llama4 import image_processing_llama4 as own

    images = processor_of("Llama4")
    rule, canvases = llama4.geometry(images), torch.tensor(own.find_supported_resolutions(16, images.size))
    monkeypatch.setattr(images, "resize", stop)
    for width, height in SIZES:
        with pytest.raises(Resized) as resized:
            images(torch.zeros(1, dtype=torch.uint8).expand(3, height, width), input_data_format="channels_first")
        first = plan_image(rule, width, height).steps[0]
        assert isinstance(first, Resize) and (first.x.length, first.y.length) == resized.value.args, (width, height)
        assert list(grid_of(rule, (width, height))) == (own.get_best_fit((height, width), canvases) // 336).tolist()


@pytest.mark.parametrize("size", [(200, 90), (700, 400), (500, 1500)])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_tiles_of_a_photo(name, size):
    images = processor_of(name, max_patches=4)
    rule, photo = FAMILIES[name].geometry(images), Image.fromarray(data.astronaut()).resize(size)
    expected = tiles_of(Reference(images, None, rule, FAMILIES[name].FAMILY).items(photo))
    assert compare_pixels([(make_tiles(photo, plan_image(rule, *size)), expected)]).failures == ()
