"""The rule of LFM2-VL."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.geometry.rule import Rule, too_thin
from visionbridge.geometry.views import Grid, ViewsRule, closest_grid
from visionbridge.records import Ceiling, Count, Positive


class Adaptive(ViewsRule, frozen=True, tag="adaptive"):
    """Keep a small image's proportions. Cut a large one into square tiles, and add it whole as a small one would be."""

    least: Positive
    most: Positive
    """The bounds on the whole image's merged patches. A thin image's may exceed `most`."""
    limit: Positive
    """The most merged patches in any view, which bounds an engine."""
    side: Count
    """A tile's edge, in merged patches."""
    most_tiles: Count
    """With 1, no image is cut."""
    split_above: Ceiling
    """An image is cut if it has more pixels than this, once its edges are rounded."""
    overview: bool = True
    """Whether the whole image follows its tiles."""
    merge: Count = 2
    """The edge of a merged patch, in patches."""

    def check(self, embeddings_per_item: int | None) -> None:
        super().check(embeddings_per_item)
        if self.limit < max(self.most, self.side**2 if self.most_tiles > 1 else 0):
            raise ValueError("geometry.limit must hold the whole image and a tile")

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        edge = self.tile[0]
        pixels = math.prod(max(round(length / edge) * edge, edge // self.merge) for length in (width, height))
        if self.most_tiles == 1 or pixels <= self.split_above:
            return self.with_views(self.stretching(self._whole(width, height, self.limit)))
        grid = closest_grid(width, height, (self.side * edge) ** 2, 2, self.most_tiles)
        # The processor pads all of an image's views to one length, and fails if the whole image is longer.
        padded = max(self.most, self.side**2)
        whole = self.stretching(self._whole(width, height, padded)) if self.overview else ()
        return self.with_views(self.stretching((self.side, self.side), grid) + whole, grid)

    def _whole(self, width: int, height: int, limit: int) -> Grid:
        edge = self.tile[0]
        rows, columns = (max(round(length / edge), 1) for length in (height, width))
        if rows * columns > self.most:
            excess = math.sqrt(height * width / (self.most * edge**2))
            rows, columns = (max(math.floor(length / excess / edge), 1) for length in (height, width))
        elif rows * columns < self.least:
            lack = math.sqrt(self.least * edge**2 / (height * width))
            rows, columns = (math.ceil(length * lack / edge) for length in (height, width))
        if rows * columns > limit:
            raise too_thin(width, height, f"which takes up to {limit} tokens in one view")
        return rows, columns

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for tiles in range(self.most_tiles - 1, 0, -1):
            yield replace(self, most_tiles=tiles)
        for most in range(min(max_tokens, self.most - 1), 0, -1):
            yield replace(self, most_tiles=1, least=min(self.least, most), most=most)

    def most_patches(self) -> int:
        return self.limit
