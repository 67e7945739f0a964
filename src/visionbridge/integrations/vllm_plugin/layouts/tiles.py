"""Models whose towers take tiles of one size."""

from typing import Any

import msgspec
from torch import Tensor

from visionbridge.integrations.vllm_plugin.layouts.base import Fields, TiledImage, as_tiles


def one_tile(fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    return [as_tiles(pixels[None]) for pixels in fields["pixel_values"]]


def counted_tiles(counts: str, fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    return [as_tiles(pixels) for pixels in fields["pixel_values"].split(fields[counts].tolist())]


def any_resolution(most_tiles: int | None, fields: Fields, config: Any, rule: Any) -> list[TiledImage]:
    """vLLM has the whole image first and may pad with blank tiles. A plan has the whole image last."""
    canvases = tuple((width, height) for height, width in config.image_grid_pinpoints)
    rule = msgspec.structs.replace(rule, canvases=canvases, most_tiles=most_tiles)
    images = []
    for pixels, (height, width) in zip(fields["pixel_values"], fields["image_sizes"].tolist(), strict=True):
        plan = rule.plan(width, height)
        images.append(TiledImage(plan, as_tiles(pixels[: plan.tiles].roll(-1, 0)).tiles))
    return images


def onevision_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    return [[as_tiles(frame[None]) for frame in frames] for frames in fields["pixel_values_videos"]]


def internvl_videos(fields: Fields, config: Any) -> list[list[TiledImage]]:
    videos = fields["pixel_values_videos"].split(fields["video_num_patches"].tolist())
    return onevision_videos({"pixel_values_videos": videos}, config)


def llama4_values(levels: Tensor) -> Tensor:
    """Its processor normalizes in bfloat16, which moves a value by up to half a level."""
    return ((levels.bfloat16() * (1 / 255) - 0.5) / 0.5).float()


def llama4_features(model: Any, inputs: Fields) -> Tensor:
    """Not `get_image_features`, which in earlier releases of transformers leaves out the projector."""
    return model.multi_modal_projector(model.vision_model(inputs["pixel_values"]).last_hidden_state)
