"""LLaVA-OneVision: LLaVA-NeXT with a bound on tokens, and one tile for an image that shares its prompt."""

from dataclasses import replace
from typing import Any

import msgspec
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.video import VideoSettings
from visionbridge.export.families import llava_next
from visionbridge.export.processors import mean_colour, require_settings
from visionbridge.export.processors.video import VideoSupport, layout_of, one_tile, sampling_of, video_processor
from visionbridge.geometry import BestFit, FixedSize


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> BestFit:
    rule = llava_next.geometry(processor, config)
    require_settings(processor, vision_aspect_ratio=config.vision_aspect_ratio)
    require_settings(processor.image_processor, do_resize=True)
    return msgspec.structs.replace(
        rule,
        most_tiles=int(config.vision_aspect_ratio.removeprefix("anyres_max_")),
        several=FixedSize(rule.tile, rule.filter, rule.tile, mean_colour(processor.image_processor)),
    )


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: BestFit) -> VideoSupport:
    videos, side = video_processor(processor), config.vision_config.image_size // config.vision_config.patch_size
    settings = VideoSettings(sampling_of(videos, "starts"), one_tile(videos, rule), pooled_side=-(-side // 2))
    return VideoSupport(settings, layout_of(processor, processor.video_token, end="{row}"))


def processor_defaults(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        "num_image_tokens": (config.vision_config.image_size // config.vision_config.patch_size) ** 2,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "vision_aspect_ratio": config.vision_aspect_ratio,
    }


FAMILY = replace(
    llava_next.FAMILY,
    model_types=("llava_onevision",),
    geometry=geometry,
    video=video,
    processor_defaults=processor_defaults,
)
