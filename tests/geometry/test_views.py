"""The rules that make views of different sizes, against their models' processors at the real sizes."""

import math

import numpy as np
import pytest
import transformers as hf
from support import pictures

from visionbridge import VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import our_items, tiles_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families import find_family
from visionbridge.geometry import plan_image

RANDOM = np.random.default_rng(0)
SIZES = [pair for longest in (40, 1200, 6000) for pair in RANDOM.integers(1, longest, (700, 2)).tolist()]
# Whole ratios make ties between grids, and halves of a merged patch make ties in rounding.
SIZES += [[unit * a, unit * b] for unit in (16, 112, 256, 384) for a in range(1, 14) for b in range(1, 14)]
SIZES += [[long, short][::turn] for long in (900, 5000, 30000) for short in (1, 9, 33) for turn in (1, -1)]


def reference_of(model_type, images, config, **settings):
    family = find_family(model_type, config.vision_config.model_type)
    processor = type("Processor", (), {"image_processor": images, **settings})()
    return Reference(processor, None, family.geometry(processor, config), family)


def lfm2_vl(**settings):
    return reference_of("lfm2_vl", hf.Lfm2VlImageProcessor(**settings), hf.Lfm2VlConfig())


def minicpm(mode="16x", **settings):
    config = hf.MiniCPMV4_6Config(vision_config={"patch_size": 14}, downsample_mode=mode)
    return reference_of("minicpmv4_6", hf.MiniCPMV4_6ImageProcessor(downsample_mode=mode, **settings), config)


def deepseek():
    images, config = hf.DeepseekOcr2ImageProcessor(), hf.DeepseekOcr2Config()
    return reference_of("deepseek_ocr2", images, config, patch_size=16, downsample_ratio=4)


def views_of(rule, width, height):
    """The grid, and each view's height and width. None for an image that is refused."""
    try:
        plan = plan_image(rule, width, height)
    except VisionBridgeError as error:
        assert "too thin" in str(error)
        return None
    assert max(cut.rows * cut.columns for cut in plan.cuts) <= rule.most_patches()
    return plan.grid, [(cut.rows * rule.tile[1], cut.columns * rule.tile[0]) for cut in plan.cuts]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_tiles": 2}, {"max_tiles": 3}, {"max_tiles": 16}, {"max_image_tokens": 100, "max_pixels_tolerance": 1.5}],
)
def test_adaptive_sizes(settings):
    reference = lfm2_vl(**settings)
    own = reference.image_processor
    tokens = {"max_image_tokens": own.max_image_tokens, "downsample_factor": 2, "encoder_patch_size": 16}
    for width, height in SIZES:
        whole = own.smart_resize(height, width, min_image_tokens=64, **tokens)[::-1]
        expected = (0, 0), [whole]
        if own._is_image_too_large(height, width, max_pixels_tolerance=own.max_pixels_tolerance, **tokens):
            across, down, *_ = own._get_grid_layout(height, width, 2, own.max_tiles, 512)
            expected = (down, across), [(512, 512)] * down * across + [whole]
        fits = math.prod(whole) <= (own.max_num_patches * 16**2 if expected[0][0] else reference.geometry.limit * 32**2)
        assert fits or max(width, height) > (50 if expected[0][0] else 1000) * min(width, height)
        assert views_of(reference.geometry, width, height) == (expected if fits else None), (width, height)


@pytest.mark.parametrize(("mode", "most"), [("16x", 9), ("16x", 36), ("16x", 2), ("4x", 9)])
def test_slices_sizes(mode, most):
    reference = minicpm(mode, max_slice_nums=most)
    own = reference.image_processor
    by_mode = {"downsample_mode": mode} if "downsample_mode" in own.find_best_resize.__code__.co_varnames else {}
    if mode == "4x" and not by_mode:
        pytest.skip("this transformers rounds every mode's sizes alike")
    for width, height in SIZES:
        grid = own.get_sliced_grid((height, width), most, 448)
        views = [own.find_best_resize((height, width), 448, 14, allow_upscale=grid is None, **by_mode)]
        if grid:
            canvas = own.get_refine_size((height, width), grid, 448, 14, allow_upscale=True, **by_mode)
            views[:0] = [(canvas[0] // grid[0], canvas[1] // grid[1])] * math.prod(grid)
        expected = (tuple(grid or (0, 0)), views) if max(width, height) <= 1000 * min(width, height) else None
        assert views_of(reference.geometry, width, height) == expected, (width, height)


def test_two_squares_sizes():
    from transformers.models.deepseek_ocr2.image_processing_deepseek_ocr2 import get_optimal_tiled_canvas

    rule = deepseek().geometry
    for width, height in SIZES:
        grid = get_optimal_tiled_canvas((height, width), (768, 768), 2, 6)[::-1] if max(width, height) > 768 else (0, 0)
        expected = grid, [(768, 768)] * math.prod(grid) + [(1024, 1024)]
        vanishes = max(width, height) >= 2048 * min(width, height)
        assert views_of(rule, width, height) == (None if vanishes else expected), (width, height)


@pytest.mark.parametrize("make", [lfm2_vl, lambda: lfm2_vl(use_thumbnail=False, resample=3), minicpm, deepseek])
def test_pixels(make):
    reference = make()
    for image in pictures((1301, 977), (333, 1601), (701, 29), (300, 201)):
        ours, theirs = our_items(reference.geometry, image), reference.items(image)
        assert [item.shapes for item in ours] == [item.shapes for item in theirs]
        assert compare_pixels([(tiles_of(ours), tiles_of(theirs))]).failures == ()
