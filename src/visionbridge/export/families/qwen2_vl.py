"""Qwen2-VL: rotary attention over a whole picture of any size, and an MLP over each 2 x 2 patches."""

from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import VideoSettings
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.export.processors.video import VideoSupport, layout_of, sampling_of, video_processor
from visionbridge.geometry import Area

_FPS = 2  # that of the models' own tools, where the processor would take every frame
_RATIO_LIMIT = 200  # the processor's


class Merger(nn.Module):
    """The model's own merger folds the batch into the tokens, which hides its layers from quantization."""

    def __init__(self, own: Any, patches: int) -> None:
        super().__init__()
        self.stands_for, self.patches = [own], patches
        self.norm, *layers = own.children()
        self.mlp = nn.Sequential(*(layers[0] if isinstance(layers[0], nn.ModuleList) else layers))
        self.norm_first = not getattr(own, "use_postshuffle_norm", False)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.norm_first:
            return self.mlp(merged_patches.merged(self.norm(hidden), self.patches))
        return self.mlp(self.norm(merged_patches.merged(hidden, self.patches)))


def _block(own: Any) -> merged_patches.RotaryBlock:
    attention = own.attn
    if hasattr(attention, "qkv"):
        qkv = list(map(merged_patches.linear, attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3)))
    else:
        qkv = [attention.q, attention.k, attention.v]
    return merged_patches.RotaryBlock(own, (own.norm1, own.norm2), (*qkv, attention.proj), own.mlp, attention.num_heads)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__()
        vision = model.visual
        self.merge = vision.spatial_merge_size
        self.patches = merged_patches.PatchEmbedding(
            vision.patch_embed, vision.patch_embed.proj, geometry.tile[0], geometry.frames
        )
        self.rotary = merged_patches.rotary_module(vision)
        self.blocks = nn.ModuleList(map(_block, vision.blocks))
        self.merger = Merger(vision.merger, self.merge**2)

    def start(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden = self.patches(pixels, positions.shape[0])
        return hidden, merged_patches.rotary_tables(
            self.rotary, hidden, merged_patches.patch_positions(positions, self.merge)
        )

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden, rotary = self.start(pixels, positions)
        for block in self.blocks:
            hidden = block(hidden, *rotary)
        return self.merger(hidden)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    images, vision = processor.image_processor, config.vision_config
    require_settings(images, do_resize=True, patch_size=vision.patch_size, merge_size=vision.spatial_merge_size)
    if set(size := size_of(images.size)) != {"shortest_edge", "longest_edge"}:
        raise unsupported("size", size)
    side = images.patch_size * images.merge_size
    bounds = size["shortest_edge"], size["longest_edge"], _RATIO_LIMIT
    return Area((side, side), filter_of(images), *bounds, merge=images.merge_size)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Area) -> VideoSupport:
    videos, vision, pixels = video_processor(processor), config.vision_config, rule.tile[0] ** 2
    require_settings(videos, do_resize=True, patch_size=vision.patch_size, merge_size=rule.merge, temporal_patch_size=2)
    require_settings(vision, temporal_patch_size=2)
    size, rule = size_of(videos.size), replace(rule, frames=2)
    frame = replace(rule, filter=filter_of(videos), least=size["shortest_edge"], most=size["longest_edge"])
    is_capped, tokens = getattr(videos, "cap_pixels_per_frame", True), videos.max_video_tokens
    if type(videos).__name__.startswith("Qwen3"):
        frame = replace(frame, whole_clip=True, cap=tokens * pixels if is_capped else None)
        settings = VideoSettings(sampling_of(videos, "rounded", _FPS), frame)
    else:
        frame = replace(frame, cap=int(tokens * pixels * 0.9) if is_capped else None)
        settings = VideoSettings(sampling_of(videos, "steps", _FPS, multiple=2), frame, most_tokens=int(tokens * 0.9))
    fields: dict[str, Any] = {}
    if type(processor).__name__.startswith("Qwen3"):
        start, end = processor.vision_start_token, processor.vision_end_token
        fields = {"item": f"<{{seconds}} seconds>{start}{{rows}}{end}", "time": "separate"}
        fields["wrapper"] = start + processor.video_token + end
    elif hasattr(vision, "tokens_per_second"):
        fields = {"time": "seconds", "positions_per_second": vision.tokens_per_second}
    return VideoSupport(settings, layout_of(processor, processor.video_token, frames=2, **fields), rule)


def _unpatched(values: Tensor, grid: Tensor, processor: Any) -> Tensor:
    """`[frames, 3, height, width]`, where an image has a copy in each frame of a pair."""
    (pairs, down, across), patch, merge = grid[0].tolist(), processor.patch_size, processor.merge_size
    values = values.reshape(pairs, down // merge, across // merge, merge, merge, 3, -1, patch, patch)
    return values.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, down * patch, across * patch)


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    return [_unpatched(inputs["pixel_values"], inputs["image_grid_thw"], images)[0]]


def frames(inputs: Inputs, videos: Any) -> Tensor:
    return _unpatched(inputs["pixel_values_videos"], inputs["video_grid_thw"], videos)


FAMILY = Family(
    model_types=("qwen2_vl",),
    tower_modules=("visual",),
    geometry=geometry,
    layout=lambda processor, config: Layout(positions="mrope"),
    body=Body,
    pictures=pictures,
    video=video,
    frames=frames,
)
