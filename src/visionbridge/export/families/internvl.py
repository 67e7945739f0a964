"""InternVL and Qianfan-OCR: tiles in the nearest proportions, a pixel shuffle and an MLP."""

import math
from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import VideoSettings
from visionbridge.export.encoders import state_indices
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, size_of, unsupported
from visionbridge.export.processors.video import VideoSupport, layout_of, one_tile, sampling_of, video_processor
from visionbridge.geometry import ClosestRatio


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: ClosestRatio) -> None:
        super().__init__()
        config, vision = model.config, model.vision_tower
        layers = vision.encoder.layer if hasattr(vision, "encoder") else vision.layers
        (depth,) = state_indices(config.vision_feature_layer, len(layers))
        self.embeddings, self.layers = vision.embeddings, layers[:depth]
        self.norm = vision.layernorm if config.vision_feature_layer == -1 else nn.Identity()
        self.first_token = 1 if config.vision_feature_select_strategy == "default" else 0
        self.shuffle, self.ratio = model.pixel_shuffle, config.downsample_ratio
        self.projector = model.multi_modal_projector

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.embeddings(pixels)
        for layer in self.layers:
            hidden = layer(hidden)
        hidden = self.norm(hidden)[:, self.first_token :]
        side = math.isqrt(hidden.shape[1])
        return self.projector(self.shuffle(hidden.unflatten(1, (side, side)), self.ratio).flatten(1, 2))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> ClosestRatio:
    images = processor.image_processor
    if set(size := size_of(images.size)) != {"width", "height"}:
        raise unsupported("size", size)
    return ClosestRatio((size["width"], size["height"]), filter_of(images), images.min_patches, images.max_patches)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: ClosestRatio) -> VideoSupport:
    videos = video_processor(processor)
    if not isinstance(videos.initial_shift, bool) and videos.initial_shift:
        raise unsupported("initial_shift", videos.initial_shift)
    sampling = sampling_of(videos, "centres" if videos.initial_shift else "steps")
    item = f"Frame{{number}}: {processor.start_image_token}{{rows}}{processor.end_image_token}"
    layout = layout_of(processor, processor.image_token, item=item, separator="\n")
    return VideoSupport(VideoSettings(sampling, one_tile(videos, rule)), layout)


FAMILY = Family(
    model_types=("internvl",),
    encoders=("internvl_vision",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=geometry,
    layout=lambda processor, config: Layout(f"{processor.start_image_token}{{rows}}{processor.end_image_token}"),
    body=Body,
    video=video,
    processor_defaults=lambda config: {"image_seq_length": config.image_seq_length},
    settings=lambda processor: {"crop_to_patches": True},
)
QIANFAN_FAMILY = replace(
    FAMILY,
    model_types=("qianfan_ocr",),
    encoders=("qianfan_ocr_vision",),
    marker=lambda processor: str(processor.image_placeholder_token),
    video=None,
)
