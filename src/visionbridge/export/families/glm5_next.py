"""GLM-5: GLM-OCR's tower, over a picture that is padded and not stretched, for an LLM with flat positions."""

from dataclasses import replace
from typing import Any

import msgspec
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import VideoSettings
from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import glm4v
from visionbridge.export.processors import filter_of, size_of
from visionbridge.export.processors.video import VideoSupport, video_processor
from visionbridge.geometry import Padded

_UNUSED_SIZE = {"longest_edge": 1}  # the processor's default, which it never reads


def _rule(processor: Any, config: PreTrainedConfig, **more: Any) -> Padded:
    """From an image processor or a video processor."""
    glm4v.require_patches(processor, config)
    side = processor.patch_size * processor.merge_size
    tokens = size_of({name: getattr(processor, name) for name in ("max_image_tokens", "min_image_tokens")})
    most, least = (count * side**2 for count in tokens.values())
    return Padded((side, side), filter_of(processor), most, least, merge=processor.merge_size, **more)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Padded:
    if (size := size_of(processor.image_processor.size)) != _UNUSED_SIZE:
        raise VisionBridgeError(
            f"This model's processor would ignore size={size}. Set min_image_tokens and max_image_tokens instead."
        )
    return _rule(processor.image_processor, config)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Padded) -> VideoSupport:
    videos = video_processor(processor)
    settings = VideoSettings(glm4v.sampling(videos), _rule(videos, config, frames=2, whole_clip=True))
    return VideoSupport(settings, glm4v.video_layout(processor), msgspec.structs.replace(rule, frames=2))


FAMILY = replace(
    glm4v.FAMILY,
    model_types=("glm5_next",),
    geometry=geometry,
    layout=lambda processor, config: Layout(),
    video=video,
)
