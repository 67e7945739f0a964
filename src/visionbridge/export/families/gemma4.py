"""Gemma 4: rotary attention over a picture that fills a budget of tokens, each the mean of 3 x 3 patches."""

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import VideoSettings
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings
from visionbridge.export.processors.video import VideoSupport, layout_of, sampling_of, video_processor
from visionbridge.geometry import Filled

_BUDGETS = 70, 140, 280, 560, 1120  # the processor's


class Body(nn.Module):
    std_bias: Tensor | None
    std_scale: Tensor

    def __init__(self, model: PreTrainedModel, geometry: Filled) -> None:
        super().__init__()
        vision, config = model.vision_tower, model.config.vision_config
        self.patch, self.merge, self.gain = config.patch_size, config.pooling_kernel_size, config.hidden_size**0.5
        self.patches, self.rotary, self.layers = vision.patch_embedder, vision.encoder.rotary_emb, vision.encoder.layers
        for name in "std_bias", "std_scale":
            self.register_buffer(name, getattr(vision, name) if config.standardize else None)
        self.projector = model.embed_vision

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        places = merged_patches.patch_positions(positions, self.merge)[None]
        places = torch.stack([places[..., 1], places[..., 0]], dim=-1)  # it has the column first
        hidden = self.patches(merged_patches.patches_of(pixels, self.patch), places, places[..., 0] < 0)
        rotary = self.rotary(hidden, places)
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=rotary, position_ids=places)
        pooled = hidden.unflatten(1, (-1, self.merge**2)).float().mean(2) * self.gain
        if self.std_bias is not None:
            pooled = (pooled - self.std_bias) * self.std_scale
        return self.projector(pooled.to(hidden.dtype))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Filled:
    images, vision = processor.image_processor, config.vision_config
    if vision is None:
        raise VisionBridgeError("This model takes no images: its config has no vision_config.")
    require_settings(
        images, do_resize=True, patch_size=vision.patch_size, pooling_kernel_size=vision.pooling_kernel_size
    )
    side = images.patch_size * images.pooling_kernel_size
    return Filled((side, side), filter_of(images), images.max_soft_tokens, _BUDGETS)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    both_ways = config.text_config.use_bidirectional_attention == "vision"
    return Layout(f"{processor.boi_token}{{rows}}{processor.eoi_token}", attention="images" if both_ways else "causal")


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Filled) -> VideoSupport:
    videos, vision = video_processor(processor), config.vision_config
    require_settings(
        videos, do_resize=True, patch_size=vision.patch_size, pooling_kernel_size=vision.pooling_kernel_size
    )
    frame = Filled(rule.tile, filter_of(videos), videos.max_soft_tokens, _BUDGETS)
    how = layout_of(processor, processor.video_token, item="{clock} " + layout(processor, config).single, separator=" ")
    return VideoSupport(VideoSettings(sampling_of(videos, "starts"), frame), how)


def unpatched(values: Tensor, positions: Tensor, patch: int) -> Tensor:
    """`[pictures, 3, height, width]`, without the padding."""
    across, down = (positions[0].amax(0) + 1).tolist()
    patches = values[:, : down * across].reshape(-1, down, across, patch, patch, 3)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, down * patch, across * patch)


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    return [unpatched(inputs["pixel_values"], inputs["image_position_ids"], images.patch_size)[0]]


FAMILY = Family(
    model_types=("gemma4",),
    tower_modules=("vision_tower", "embed_vision"),
    geometry=geometry,
    layout=layout,
    body=Body,
    pictures=pictures,
    video=video,
    frames=lambda inputs, videos: unpatched(
        inputs["pixel_values_videos"], inputs["video_position_ids"], videos.patch_size
    ),
)
