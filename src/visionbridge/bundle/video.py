"""The manifest's account of how a video becomes frames for the tower. How it enters a prompt is in bundle.text."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from visionbridge.geometry import Geometry
from visionbridge.records import Count, PositiveInt32, Record

MOST_FRAMES = 2048
"""In one clip, after sampling."""
FrameCount = Annotated[int, Meta(ge=1, le=MOST_FRAMES)]
Rate = Annotated[float, Meta(gt=0, le=1000)]


class Sampling(Record, frozen=True):
    """Which frames are taken by default: `fps` of them for each second, within the bounds, or else `most`."""

    spacing: Literal[
        "starts", "steps", "centres", "rounded", "truncated", "ticks", "whole_seconds", "whole_ticks", "tenths"
    ]
    """`starts`, `steps` and `centres` cut the video into equal parts. `rounded` and `truncated` go from first frame to
    last. The others take the first frame after each tick of a clock, and differ in where they stop. But
    `tenths` takes the frame that is shown at each tick, and for a long video at evenly spread tenths of a second."""
    most: FrameCount
    fps: Rate | None = None
    fewest: FrameCount = 1
    multiple: Count = 1
    """The number of frames is a multiple of this, if the video has so many."""
    margin: Annotated[float, Meta(ge=0, le=60)] = 0
    """The seconds that are left out at each end of a long video."""
    short_fps: tuple[tuple[PositiveInt32, Rate], ...] = ()
    """Seconds and a rate. The first whose seconds the video does not exceed replaces `fps`."""

    @property
    def follows_clock(self) -> bool:
        return self.spacing in ("ticks", "whole_seconds", "whole_ticks", "tenths")


class VideoSettings(Record, frozen=True):
    sampling: Sampling
    geometry: Geometry
    """The rule for one frame. It must give one item, or views with no newline."""
    pooled_side: Count | None = None
    """If set, each frame's square of embeddings is resampled bilinearly to this side."""
    most_tokens: PositiveInt32 | None = None
    """The default `max_tokens` for a clip, where the model's other settings would not bound it."""

    def check(self, image_rule: Geometry | None, embeddings_per_item: int | None) -> None:
        if image_rule is None or self.geometry.graph_inputs() != image_rule.graph_inputs():
            raise ValueError("the video's geometry does not give the graph's inputs")
        if image_rule.is_lined or self.geometry.is_lined:
            raise ValueError("video cannot go with a lined rule")
        views = self.geometry.has_views and image_rule.has_views and not image_rule.newline_embeddings
        if not (self.geometry.gives_one_item or views):
            raise ValueError("the video's geometry must give one item for a frame")
        self.geometry.check(embeddings_per_item)
        if self.sampling.fewest > self.sampling.most:
            raise ValueError("the video's fewest frames are more than its most")
        if self.sampling.follows_clock and self.sampling.fps is None:
            raise ValueError("the video's spacing needs an fps")
        if self.pooled_side:
            places = (embeddings_per_item or 0) - image_rule.newline_embeddings
            if self.geometry.is_native or math.isqrt(places) ** 2 != places or self.pooled_side**2 > places:
                raise ValueError("the video's pooled_side needs tiles whose embeddings are a square at least as large")
