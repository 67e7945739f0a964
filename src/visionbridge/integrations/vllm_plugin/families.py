"""The model classes of vLLM that the plugin covers, and how each lays out the pixels of its images and videos."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from visionbridge.geometry.plans import Cut, PreprocessingPlan

Fields = Mapping[str, Any]
"""What vLLM passes to `embed_multimodal` for some images or videos. A field is a list where their shapes differ."""

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
"""The field that holds the pixels of each kind of input."""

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


def _as_pair(patches: Tensor) -> TiledImage:
    """`patches` is `[frames, rows, columns, height, width, 3]`, for frames that make one item."""
    plan = _as_picture(patches[0]).plan
    return TiledImage(replace(plan, steps=plan.steps * len(patches), frames=len(patches)), patches.flatten(0, 2))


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


def _qwen(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """An image is one item of equal frames."""
    images = _qwen_patches(fields["pixel_values"], fields["image_grid_thw"], config)
    return [_as_picture(patches[0, 0]) for patches in images]


def _qwen_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    videos = _qwen_patches(fields["pixel_values_videos"], fields["video_grid_thw"], config)
    return [list(map(_as_pair, items)) for items in videos]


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


def _onevision_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    return [[_as_tiles(frame[None]) for frame in frames] for frames in fields["pixel_values_videos"]]


def _internvl_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    videos = fields["pixel_values_videos"].split(fields["video_num_patches"].tolist())
    return _onevision_videos({"pixel_values_videos": videos}, config)


def _gemma4_frames(fields: Fields) -> Fields:
    """vLLM makes a video's frames as it does images, and so they are named here."""
    positions = fields["pixel_position_ids_videos"]
    return _gemma4_arguments({"pixel_values": fields["pixel_values_videos"], "pixel_position_ids": positions})


def _gemma4_arguments(fields: Fields) -> Fields:
    return {**fields, "image_position_ids": fields["pixel_position_ids"]}


def _gemma4_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    frames = iter(_gemma4(_gemma4_frames(fields), config, None))
    return [list(islice(frames, int(count))) for count in fields["video_frame_counts"]]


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
    read_videos: Callable[[Fields, Any], list[list[TiledImage]]] | None = None
    """From the fields and the model's config: each video's frames, or pairs of them. None if vLLM takes no video."""
    video_for_transformers: Callable[[Fields], Fields] = dict
    """One video's fields as the arguments of `get_video_features` or, if they have no video, `get_image_features`."""


_IDEFICS3 = Family(
    partial(_counted_tiles, "num_patches"),
    for_transformers=lambda fields: {"pixel_values": fields["pixel_values"][None]},
    owner="model",
)
_PIXTRAL = Family(_pixtral, for_transformers=_with_sizes)
_QWEN = Family(_qwen, channel_run=lambda shape: shape[-1] // 3, read_videos=_qwen_videos)

FAMILIES = {
    "Blip2ForConditionalGeneration": Family(_one_tile),
    "Gemma3ForConditionalGeneration": Family(partial(_counted_tiles, "num_patches")),
    "Gemma4ForConditionalGeneration": Family(
        _gemma4,
        channel_run=lambda shape: 1,
        for_transformers=_gemma4_arguments,
        read_videos=_gemma4_videos,
        video_for_transformers=_gemma4_frames,
    ),
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "InternS1ForConditionalGeneration": Family(  # it serves InternVL
        partial(_counted_tiles, "image_num_patches"),
        read_videos=_internvl_videos,
        video_for_transformers=lambda fields: {"pixel_values": fields["pixel_values_videos"]},
    ),
    "LlavaForConditionalGeneration": Family(_one_tile),
    "LlavaNextForConditionalGeneration": Family(partial(_any_resolution, None)),
    "LlavaOnevisionForConditionalGeneration": Family(
        partial(_any_resolution, _ONEVISION_TILES),
        read_videos=_onevision_videos,
        # The argument's name differs between releases of transformers.
        video_for_transformers=lambda fields: {**fields, "pixel_values": fields["pixel_values_videos"]},
    ),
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
