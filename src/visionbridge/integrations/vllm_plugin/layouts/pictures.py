"""Models whose towers take a whole picture at its own resolution."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from visionbridge.checkpoints.image_features import image_features, joined
from visionbridge.integrations.vllm_plugin.layouts.base import Fields, TiledImage, as_pair, as_picture, cut, merged


def pixtral(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """Each image is `[3, height, width]`."""
    side = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
    return [as_picture(cut(pixels, side)) for pixels in fields["pixel_values"]]


def lighton_ocr(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """As Pixtral's, but the bundle may take single patches and merge them itself."""
    side = config.vision_config.patch_size * config.spatial_merge_size // rule.merge
    return [as_picture(cut(pixels, side)) for pixels in fields["pixel_values"]]


def with_sizes(fields: Fields) -> Fields:
    return {**fields, "image_sizes": torch.tensor([fields["pixel_values"].shape[-2:]])}


def _qwen_patches(values: Tensor, sizes: Tensor, config: Any) -> list[Tensor]:
    """Each image or video as `[items, frames, rows, columns, height, width, 3]`.

    In `values` the patches of each merged patch are consecutive, and each is `[3, frames, height, width]`.
    """
    patch, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    found = []
    for pixels, (items, down, across) in zip(values.split(sizes.prod(1).tolist()), sizes.tolist(), strict=True):
        grid, side = (down // merge, across // merge), merge * patch
        patches = pixels.reshape(items, *grid, merge, merge, 3, -1, patch, patch).permute(0, 6, 1, 2, 3, 7, 4, 8, 5)
        found.append(patches.reshape(items, -1, *grid, side, side, 3))
    return found


def qwen(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """An image is one item of equal frames."""
    images = _qwen_patches(fields["pixel_values"], fields["image_grid_thw"], config)
    return [as_picture(patches[0, 0]) for patches in images]


def qwen_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    videos = _qwen_patches(fields["pixel_values_videos"], fields["video_grid_thw"], config)
    return [list(map(as_pair, items)) for items in videos]


def paddleocr(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """Patches of `[3, height, width]` go row by row. vLLM 0.32 keeps the images apart, and 0.36 joins them."""
    values, sizes = fields["pixel_values"], fields["image_grid_thw"]
    if isinstance(values, Tensor):
        values = values.flatten(0, -4).split(sizes.prod(1).tolist())
    grids = (pixels.unflatten(0, size[1:]).movedim(2, 4) for pixels, size in zip(values, sizes.tolist(), strict=True))
    return [as_picture(merged(patches, config.vision_config.spatial_merge_size)) for patches in grids]


def paddleocr_arguments(fields: Fields) -> Fields:
    return {**fields, "pixel_values": fields["pixel_values"].flatten(0, -4)}


def paddleocr_features(model: Any, inputs: Fields) -> Tensor:
    """transformers 5.19 aligns the corners as it stretches the table of positions. vLLM and later releases do not."""
    for module in model.modules():
        if hasattr(module, "interpolation_align_corners"):
            module.interpolation_align_corners = False
    return joined(image_features(model, inputs))


def _placed_patches(fields: Fields, side: int) -> list[Tensor]:
    """Patches of `[height, width, 3]` go row by row, and then comes padding. A position is a column and a row."""
    images = []
    for pixels, positions in zip(fields["pixel_values"], fields["pixel_position_ids"], strict=True):
        columns, rows = (positions.amax(0) + 1).tolist()
        images.append(pixels[: rows * columns].reshape(rows, columns, side, side, 3))
    return images


def gemma4(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    patch, merge = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
    return [as_picture(merged(patches, merge)) for patches in _placed_patches(fields, patch)]


def gemma4_unified(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """Its processor has merged the patches already."""
    side = config.vision_config.patch_size * config.vision_config.pooling_kernel_size
    return list(map(as_picture, _placed_patches(fields, side)))


def gemma4_frames(fields: Fields) -> Fields:
    """vLLM makes a video's frames as it does images, and so they are named here."""
    positions = fields["pixel_position_ids_videos"]
    return gemma4_arguments({"pixel_values": fields["pixel_values_videos"], "pixel_position_ids": positions})


def gemma4_arguments(fields: Fields) -> Fields:
    return {**fields, "image_position_ids": fields["pixel_position_ids"]}


def gemma4_videos(read: Callable[..., list[TiledImage]], fields: Fields, config: Any) -> list[list[TiledImage]]:
    frames = iter(read(gemma4_frames(fields), config, None))
    return [list(islice(frames, int(count))) for count in fields["video_frame_counts"]]
