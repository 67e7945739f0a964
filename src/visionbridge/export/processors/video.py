"""Reads a transformers video processor's settings. With one that we do not implement, the bundle takes no video."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import ProcessorMixin

from visionbridge.bundle.text import VideoLayout
from visionbridge.bundle.video import MOST_FRAMES, Sampling, VideoSettings
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.errors import VisionBridgeError
from visionbridge.export.processors.settings import fixed_size, unsupported
from visionbridge.export.processors.tokenizers import token_id
from visionbridge.geometry import FixedSize, Geometry

_DEFAULT_FRAMES = 32
"""For a processor that would take every frame. These models were trained on up to this many."""


@dataclass(frozen=True)
class VideoSupport:
    settings: VideoSettings
    layout: VideoLayout
    image_rule: Geometry | None = None
    """Replaces the family's, if the graph must take pairs of frames."""
    chat_template: str | None = None
    """For messages that hold a video, if the processor has another template for those."""


def video_processor(processor: ProcessorMixin) -> Any:
    """One graph serves images and frames, and it does the normalising."""
    if (videos := getattr(processor, "video_processor", None)) is None:
        raise VisionBridgeError("The model's processor takes no video.")
    ours, theirs = Normalization.of(processor.image_processor), Normalization.of(videos)
    if not (np.allclose(ours.scale, theirs.scale) and np.allclose(ours.shift, theirs.shift)):
        raise VisionBridgeError("The video processor's image_mean or image_std is not the image processor's.")
    return videos


def sampling_of(videos: Any, spacing: Any, default_fps: float | None = None, **more: Any) -> Sampling:
    """A processor's `num_frames` is a count, or beside `fps` a bound."""
    count, fps = getattr(videos, "num_frames", None), getattr(videos, "fps", None)
    most = count or getattr(videos, "max_frames", None) or _DEFAULT_FRAMES
    if most > MOST_FRAMES:
        raise unsupported("max_frames", most)
    fewest = min(getattr(videos, "min_frames", None) or 1, most)
    return Sampling(spacing, most, fps or (None if count else default_fps), fewest, **more)


def one_tile(videos: Any, image_rule: Geometry) -> FixedSize:
    if (rule := fixed_size(videos)).tile != image_rule.tile:
        raise VisionBridgeError(
            f"The video processor makes frames of {rule.tile}, and the tower takes {image_rule.tile}."
        )
    return rule


def layout_of(processor: ProcessorMixin, placeholder: str, **fields: Any) -> VideoLayout:
    if (number := token_id(processor.tokenizer, placeholder)) is None:
        raise VisionBridgeError(f"The video's placeholder {placeholder!r} is not one token of the tokenizer.")
    return VideoLayout(str(processor.video_token), str(placeholder), number, **fields)
