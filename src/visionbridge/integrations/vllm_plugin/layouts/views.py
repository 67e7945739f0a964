"""Models that make views of different sizes from one image. vLLM has them in the order that the LLM reads."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from visionbridge.geometry.plans import Cut, PreprocessingPlan
from visionbridge.integrations.vllm_plugin.layouts.base import Fields, TiledImage, cut, merged


def _as_views(views: Sequence[Tensor]) -> TiledImage:
    """Each is `[rows, columns, height, width, 3]`. With no grid in the plan, their embeddings stay in this order."""
    tile, cuts = (views[0].shape[3], views[0].shape[2]), tuple(Cut(*view.shape[:2]) for view in views)
    plan = PreprocessingPlan(tile, cuts, native=True, views=True)
    return TiledImage(plan, torch.cat([view.flatten(0, 1) for view in views]))


def lfm2(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """In each view, patches of `[height, width, 3]` go row by row, and then comes padding."""
    patch, shapes = config.vision_config.patch_size, fields["spatial_shapes"].tolist()
    views = (
        merged(pixels[: rows * columns].reshape(rows, columns, patch, patch, 3), config.downsample_factor)
        for pixels, (rows, columns) in zip(fields["pixel_values"], shapes, strict=True)
    )
    return [_as_views(list(islice(views, count))) for count in fields["num_patches"].tolist()]


def lfm2_arguments(fields: Fields) -> Fields:
    """vLLM keeps no mask of the padding."""
    lengths = fields["spatial_shapes"].prod(1, keepdim=True)
    return {**fields, "pixel_attention_mask": (torch.arange(fields["pixel_values"].shape[1]) < lengths).int()}


def _strips(views: Tensor, sizes: Tensor) -> list[Tensor]:
    """Each view is all of its patches in one row, `[3, height, width]`, padded on the right. This drops the padding."""
    return [view[..., : count * view.shape[1]] for view, count in zip(views, sizes.prod(1).tolist(), strict=True)]


def minicpm(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    images, patch = [], config.vision_config.patch_size
    each = fields["pixel_values"], fields["tgt_sizes"], fields["use_vit_merger"]
    for views, sizes, merges_twice in zip(*each, strict=True):
        strips = zip(_strips(views, sizes), sizes.tolist(), strict=True)
        grids = (cut(strip, patch)[0].unflatten(0, size) for strip, size in strips)
        images.append(_as_views([merged(patches, 4 if merges_twice else 2) for patches in grids]))
    return images


def minicpm_arguments(fields: Fields) -> Fields:
    (views,), (sizes,) = fields["pixel_values"], fields["tgt_sizes"]
    return {"pixel_values": torch.cat(_strips(views, sizes), dim=2)[None], "target_sizes": sizes}


def minicpm_frames(fields: Fields) -> Fields:
    """vLLM makes a video's frames as it does images, and gives all of their views as if they were one image's."""
    others = {name: fields[f"video_{name}"] for name in ("tgt_sizes", "use_vit_merger")}
    return {"pixel_values": fields["pixel_values_videos"], **others}


def minicpm_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    return [[views] for views in minicpm(minicpm_frames(fields), config, None)]
