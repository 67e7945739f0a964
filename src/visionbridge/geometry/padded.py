"""The rule of GLM-5 and Kimi K2.5."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from visionbridge.geometry.pairs import PairingRule
from visionbridge.geometry.plans import Cut, Pad, PreprocessingPlan, stretch
from visionbridge.geometry.rule import Rule
from visionbridge.records import Ceiling, Count, Positive, PositiveInt32, Size


class Padded(PairingRule, frozen=True, tag="padded"):
    """Keep the proportions, and pad with black on the right and below to whole merged patches."""

    most: Ceiling
    """Pixels, with the padding. Under `longest_edge` they are estimated from whole patches, and may be a few more."""
    least: PositiveInt32 | None = None
    """If set, an image with fewer pixels is enlarged."""
    longest_edge: Positive | None = None
    """If set, the image is shrunk by one factor to meet this and `most`. If not, it gets the largest grid that fits."""
    merge: Count = 2
    """The edge of a merged patch, in patches."""
    frames: Literal[1, 2] = 1
    whole_clip: bool = False
    """For a video, `least` and `most` bound all of its items together, and not each."""

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_square_tile()
        if self.tile[0] % self.merge:
            raise ValueError("geometry.merge must divide the tile")
        if self.longest_edge and (self.least or self.whole_clip):
            raise ValueError("geometry.longest_edge cannot go with least or whole_clip")

    @property
    def frames_in_item(self) -> int:
        return self.frames

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        if self.longest_edge is None:
            return self._fitted(width, height, 1)
        patch, edge = self.tile[0] // self.merge, self.longest_edge
        patches = max(width // patch, 1) * max(height // patch, 1)
        scale = min(1, math.sqrt(self.most // patch**2 / patches), edge / height, edge / width)
        size = max(int(width * scale), 1), max(int(height * scale), 1)
        return self._padded(size, self._canvas(*size))

    def plan_frame(self, width: int, height: int, frames: int) -> PreprocessingPlan:
        return self._fitted(width, height, frames / self.frames) if self.whole_clip else self.plan(width, height)

    def _fitted(self, width: int, height: int, items: float) -> PreprocessingPlan:
        """The bounds hold for this many items together. A frame that lacks its pair is half of one."""
        least, whole, canvas = self.least or 0, max(round(items), 1), self._canvas(width, height)

        def at_height(lower: int) -> Size:
            return self._canvas(max(width * lower // height, 1), lower)

        if whole * math.prod(canvas) < least:
            lack = math.sqrt(least / (items * height * width))
            canvas = self._canvas(math.ceil(width * lack), math.ceil(height * lack))
        if whole * math.prod(canvas) > self.most:
            tallest = bisect_right(range(1, height + 1), self.most, key=lambda one: whole * math.prod(at_height(one)))
            canvas = at_height(tallest) if tallest else self.tile
        scale = min(canvas[0] / width, canvas[1] / height)
        scale = scale if items * height * width < least else min(scale, 1)
        return self._padded((max(int(width * scale), 1), max(int(height * scale), 1)), canvas)

    def _canvas(self, width: int, height: int) -> Size:
        return width + -width % self.tile[0], height + -height % self.tile[1]

    def _padded(self, size: Size, canvas: Size) -> PreprocessingPlan:
        grid = canvas[1] // self.tile[1], canvas[0] // self.tile[0]
        steps = stretch(size, self.filter), Pad(canvas, 0, 0, (0, 0, 0)), Cut(*grid)
        return PreprocessingPlan(self.tile, steps, grid, native=True)

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        pixels = self.tile[0] ** 2
        for patches in range(min(max_tokens, self.most // pixels), 0, -1):
            most = patches * pixels
            yield replace(self, least=self.least and min(self.least, most), most=most, whole_clip=False)

    def most_patches(self) -> int:
        side = self.tile[0]
        if self.longest_edge is None:
            return max(self.most // side**2, 1)
        # Each edge may be a patch longer than was estimated, and is then padded. That adds most to a thin image.
        most, longest, added = self.most / side**2, self.longest_edge / side, 1 + 1 / self.merge
        return min(int(most + added * (longest + most / longest) + added**2), math.ceil(longest) ** 2)
