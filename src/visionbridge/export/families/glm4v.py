"""GLM-4V and GLM-OCR: rotary attention over a whole picture, a convolution over each 2 x 2 patches, and a gated MLP.

GLM-4V adds a learned table of positions. GLM-OCR has none, and normalises each head's queries and keys.
"""

from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout, VideoLayout
from visionbridge.bundle.video import MOST_FRAMES, Sampling, VideoSettings
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.export.processors.video import VideoSupport, layout_of, video_processor
from visionbridge.geometry import Area, Padded


def _block(own: Any) -> merged_patches.RotaryBlock:
    part = own.attn
    biases = [None] * 3 if part.qkv.bias is None else part.qkv.bias.chunk(3)
    layers = *map(merged_patches.linear, part.qkv.weight.chunk(3), biases), part.proj
    head_norms = (part.q_norm, part.k_norm) if hasattr(part, "q_norm") else ()
    return merged_patches.RotaryBlock(own, (own.norm1, own.norm2), layers, own.mlp, part.num_heads, head_norms)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Area | Padded) -> None:
        super().__init__()
        vision = model.visual
        self.merge, self.rotary = vision.spatial_merge_size, merged_patches.rotary_module(vision)
        self.patches = merged_patches.PatchEmbedding(
            vision.patch_embed, vision.patch_embed.proj, geometry.tile[0], geometry.frames
        )
        self.first_norm, self.table = getattr(vision, "post_conv_layernorm", nn.Identity()), None
        if own := getattr(vision, "embeddings", None):
            self.table = merged_patches.PositionTable(own.position_embedding.weight, own.interpolated_method)
        self.blocks, self.last_norm = nn.ModuleList(map(_block, vision.blocks)), vision.post_layernorm
        self.downsample, self.merger = merged_patches.linear_over_squares(vision.downsample), vision.merger

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden = self.first_norm(self.patches(pixels, positions.shape[0]))
        patches = merged_patches.patch_positions(positions, self.merge)
        rotary = merged_patches.rotary_tables(self.rotary, hidden, patches)
        hidden = hidden if self.table is None else self.table(hidden, patches)
        for block in self.blocks:
            hidden = block(hidden, *rotary)
        return self.merger(self.downsample(merged_patches.merged(self.last_norm(hidden), self.merge**2)))


def require_patches(processor: Any, config: PreTrainedConfig) -> None:
    """For an image processor or a video processor."""
    vision = config.vision_config
    sizes = {"patch_size": vision.patch_size, "merge_size": vision.spatial_merge_size}
    require_settings(processor, do_resize=True, temporal_patch_size=2, **sizes)
    require_settings(vision, temporal_patch_size=2)
    if hasattr(processor, "patch_expand_factor"):
        require_settings(processor, patch_expand_factor=1)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    require_patches(processor.image_processor, config)
    rule = qwen2_vl.geometry(processor, config)
    if rule.least % 2 or rule.most % 2:
        raise VisionBridgeError(
            f"This model counts an image as two frames, so its bounds on pixels must be even. They are {rule.least} "
            f"and {rule.most}."
        )
    return replace(rule, least=rule.least // 2, most=rule.most // 2, enlarge="truncated")


def sampling(videos: Any) -> Sampling:
    """Each generation's processor has its own way."""
    name, fps, seconds = type(videos).__name__, videos.fps, videos.max_duration
    if name == "Glm46VVideoProcessor":  # which ignores its settings
        return Sampling("whole_seconds", 640, 1, multiple=2, short_fps=((30, 6), (300, 2)))
    if name == "Glm4vVideoProcessor" and seconds * fps % 1 == 0:
        found = Sampling("ticks", int(seconds * fps), fps, multiple=2)
    elif name == "GlmgaVideoProcessor":
        found = Sampling("whole_ticks", videos.max_frames, fps, multiple=2)
    elif name == "Glm5NextVideoProcessor":
        most = min(videos.max_frames, int(seconds * fps)) if seconds > 0 else videos.max_frames
        found = Sampling("whole_seconds", most, fps, multiple=2)
    else:
        raise VisionBridgeError(f"A {name} with fps={fps} and max_duration={seconds} is not supported.")
    if not 0 < found.most <= MOST_FRAMES:
        raise VisionBridgeError(
            f"The video processor takes up to {found.most} frames, and a clip has 1 to {MOST_FRAMES}."
        )
    return found


def video_layout(processor: ProcessorMixin) -> VideoLayout:
    """Each pair is written as an image, and followed by the time of its first frame."""
    time = "{first_whole_seconds}" if type(processor).__name__ == "Glm4vProcessor" else "{first_seconds} seconds"
    start, end = "<|begin_of_video|>", "<|end_of_video|>"
    text = {"start": start, "item": "<|begin_of_image|>{rows}<|end_of_image|>" + time, "end": end}
    wrapper = start + processor.video_token + end
    return layout_of(processor, processor.image_token, frames=2, wrapper=wrapper, time="separate", **text)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Area) -> VideoSupport:
    require_patches(videos := video_processor(processor), config)
    if set(size := size_of(videos.size)) != {"shortest_edge", "longest_edge"}:
        raise unsupported("size", size)
    rule, least, most = replace(rule, frames=2), size["shortest_edge"], size["longest_edge"]
    frame = replace(rule, filter=filter_of(videos), least=least, most=most, whole_clip=True)
    return VideoSupport(VideoSettings(sampling(videos), frame), video_layout(processor), rule)


FAMILY = Family(
    model_types=("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr"),
    tower_modules=("visual",),
    geometry=geometry,
    layout=lambda processor, config: Layout(positions="mrope"),
    body=Body,
    pictures=qwen2_vl.pictures,
    video=video,
    frames=qwen2_vl.frames,
)
