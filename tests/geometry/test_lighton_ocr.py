"""LightOnOCR's rounding to single patches, against its processor with the published settings."""

import numpy as np
import pytest
import torch
import transformers
from tiny import MODELS

from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families import lighton_ocr
from visionbridge.geometry import plan_image
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import make_tiles


@pytest.fixture(scope="module", params=[14, 28])
def reference(request):
    images = transformers.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=request.param)
    processor = transformers.LightOnOcrProcessor(images, MODELS["lighton-ocr"]()[1].tokenizer)
    rule = lighton_ocr.geometry(processor, transformers.LightOnOcrConfig())
    return Reference(processor, None, rule, lighton_ocr.FAMILY)


def test_sizes_and_token_counts_equal_the_processors(reference):
    processor, rule = reference.processor, reference.geometry
    for width, height in np.random.default_rng(0).integers(60, 5000, (150, 2)).tolist():
        inputs = reference.inputs([torch.empty(3, height, width, dtype=torch.uint8, device="meta")])
        plan = plan_image(rule, width, height)
        ((rows, columns),) = [(cut.rows, cut.columns) for cut in plan.cuts]
        assert (rows * rule.tile[1], columns * rule.tile[0]) == tuple(inputs["image_sizes"][0])
        assert plan.grid[0] * plan.grid[1] == processor.replace_image_token(inputs, 0).count(processor.image_token)
        assert rows * columns <= rule.most_patches()


@pytest.mark.parametrize("size", [(1654, 2339), (612, 792), (29, 43)])
def test_a_pages_pixels_equal_the_processors(reference, size):
    image = scene(*size, 0)
    ours = make_tiles(image, plan_image(reference.geometry, *size))
    assert compare_pixels([(ours, tiles_of(reference.items(image)))]).failures == ()


def test_an_edge_of_one_patch_is_given_two(reference):
    assert plan_image(reference.geometry, 280, 9).grid == (1, 10)
