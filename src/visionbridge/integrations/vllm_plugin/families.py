"""The model classes of vLLM that the plugin covers, and how each lays out its images' pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from visionbridge.geometry.plans import Cut, PreprocessingPlan

Fields = Mapping[str, Any]
"""What vLLM passes to `embed_multimodal` for some images. A field is a list where their shapes differ."""

_ONEVISION_TILES = 9  # vLLM's prompts assume this bound, whatever the model's config says


class TiledImage(NamedTuple):
    plan: PreprocessingPlan
    """Only its cuts and its grid count, since vLLM has done the resizing."""
    tiles: Tensor
    """`[tiles, height, width, 3]`. Under a native rule they are merged patches."""


def _as_tiles(pixels: Tensor) -> TiledImage:
    """`pixels` is `[tiles, 3, height, width]`."""
    tile = pixels.shape[3], pixels.shape[2]
    return TiledImage(PreprocessingPlan(tile, (Cut(len(pixels), 1),)), pixels.permute(0, 2, 3, 1))


def _as_picture(patches: Tensor) -> TiledImage:
    """`patches` is `[rows, columns, height, width, 3]`."""
    rows, columns, height, width, _ = patches.shape
    plan = PreprocessingPlan((width, height), (Cut(rows, columns),), (rows, columns), native=True)
    return TiledImage(plan, patches.flatten(0, 1))


def _one_tile(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    return [_as_tiles(pixels[None]) for pixels in fields["pixel_values"]]


def _counted_tiles(counts: str, fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    return [_as_tiles(pixels) for pixels in fields["pixel_values"].split(fields[counts].tolist())]


def _any_resolution(most_tiles: int | None, fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """vLLM has the whole image first and may pad with blank tiles. A plan has the whole image last."""
    canvases = tuple((width, height) for height, width in config.image_grid_pinpoints)
    rule = msgspec.structs.replace(rule, canvases=canvases, most_tiles=most_tiles)
    images = []
    for pixels, (height, width) in zip(fields["pixel_values"], fields["image_sizes"].tolist(), strict=True):
        plan = rule.plan(width, height)
        images.append(TiledImage(plan, _as_tiles(pixels[: plan.tiles].roll(-1, 0)).tiles))
    return images


def _pixtral(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """Each image is `[3, height, width]`."""
    side = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
    cut = (pixels.unflatten(2, (-1, side)).unflatten(1, (-1, side)) for pixels in fields["pixel_values"])
    return [_as_picture(patches.permute(1, 3, 2, 4, 0)) for patches in cut]


def _qwen(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """The patches of each merged patch are consecutive. Each is `[3, frames, height, width]`, with equal frames."""
    patch, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    grids = [(down // merge, across // merge) for _, down, across in fields["image_grid_thw"].tolist()]
    images = []
    for pixels, grid in zip(fields["pixel_values"].split([r * c * merge**2 for r, c in grids]), grids, strict=True):
        frame = pixels.reshape(*grid, merge, merge, 3, -1, patch, patch)[..., 0, :, :]
        images.append(_as_picture(frame.permute(0, 1, 2, 5, 3, 6, 4).reshape(*grid, merge * patch, merge * patch, 3)))
    return images


def _gemma4(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """Patches of `[height, width, 3]` go row by row, and then comes padding. A position is a column and a row."""
    patch, merge = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
    images = []
    for pixels, positions in zip(fields["pixel_values"], fields["pixel_position_ids"], strict=True):
        columns, rows = ((positions.amax(0) + 1) // merge).tolist()
        patches = pixels[: rows * columns * merge**2].reshape(rows, merge, columns, merge, patch, patch, 3)
        patches = patches.permute(0, 2, 1, 4, 3, 5, 6).reshape(rows, columns, merge * patch, merge * patch, 3)
        images.append(_as_picture(patches))
    return images


def _with_sizes(fields: Fields) -> Fields:
    return {**fields, "image_sizes": torch.tensor([fields["pixel_values"].shape[-2:]])}


@dataclass(frozen=True)
class Family:
    read: Callable[[Fields, Any, Any], list[TiledImage]]
    """From the fields, the model's config and the bundle's geometry rule: each image's tiles, in the tower's order."""
    channel_run: Callable[[Sequence[int]], int] = lambda shape: shape[-2] * shape[-1]
    """From the shape of `pixel_values`: how many consecutive values are of one colour channel."""
    for_transformers: Callable[[Fields], Fields] = dict
    """One image's fields as the arguments of transformers' `get_image_features`."""
    owner: str = ""
    """The submodule of vLLM's model that holds the tower's modules, under the names that transformers gives them."""


_IDEFICS3 = Family(
    partial(_counted_tiles, "num_patches"),
    for_transformers=lambda fields: {"pixel_values": fields["pixel_values"][None]},
    owner="model",
)
_PIXTRAL = Family(_pixtral, for_transformers=_with_sizes)
_QWEN = Family(_qwen, channel_run=lambda shape: shape[-1] // 3)

FAMILIES = {
    "Blip2ForConditionalGeneration": Family(_one_tile),
    "Gemma3ForConditionalGeneration": Family(partial(_counted_tiles, "num_patches")),
    "Gemma4ForConditionalGeneration": Family(
        _gemma4,
        channel_run=lambda shape: 1,
        for_transformers=lambda fields: {**fields, "image_position_ids": fields["pixel_position_ids"]},
    ),
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "InternS1ForConditionalGeneration": Family(partial(_counted_tiles, "image_num_patches")),  # it serves InternVL
    "LlavaForConditionalGeneration": Family(_one_tile),
    "LlavaNextForConditionalGeneration": Family(partial(_any_resolution, None)),
    "LlavaOnevisionForConditionalGeneration": Family(partial(_any_resolution, _ONEVISION_TILES)),
    "Mistral3ForConditionalGeneration": _PIXTRAL,
    "PaliGemmaForConditionalGeneration": Family(_one_tile),
    "Qwen2VLForConditionalGeneration": _QWEN,
    "Qwen2_5_VLForConditionalGeneration": _QWEN,
    "Qwen3VLForConditionalGeneration": _QWEN,
    "Qwen3VLMoeForConditionalGeneration": _QWEN,
    "Qwen3_5ForConditionalGeneration": _QWEN,
    "Qwen3_5MoeForConditionalGeneration": _QWEN,
    "SmolVLMForConditionalGeneration": _IDEFICS3,
}
"""By the name of vLLM's class."""


def family_of(class_name: str, config: Any) -> Family:
    """LLaVA's class also serves Pixtral, whose tower takes whole pictures."""
    return _PIXTRAL if config.vision_config.model_type == "pixtral" else FAMILIES[class_name]
