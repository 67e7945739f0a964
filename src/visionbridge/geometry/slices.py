"""The rule of MiniCPM-V."""

import math
from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace

from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.geometry.rule import Rule, too_thin
from visionbridge.geometry.views import Grid, ViewsRule
from visionbridge.records import Count, Positive


class Slices(ViewsRule, frozen=True, tag="slices"):
    """Cut a large image into equal tiles, and scale each of them and the whole image to about one area."""

    resolution: Positive
    """The edge of a square of that area."""
    most: Count
    """Tiles. With 1, no image is cut."""
    ratio_limit: Positive

    overview_first: ClassVar[bool] = True

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        if max(width, height) / min(width, height) > self.ratio_limit:
            raise too_thin(width, height, f"which takes proportions of up to {self.ratio_limit} to 1")
        whole = self.stretching(self._scaled(width, height))
        if (wanted := min(math.ceil(width * height / self.resolution**2), self.most)) == 1:
            return self.with_views(whole)
        counts = range(max(wanted - 1, 2), min(wanted + 1, self.most) + 1)
        grids = [(rows, count // rows) for count in counts for rows in range(1, count + 1) if not count % rows]
        grid = min(grids, key=lambda grid: (abs(math.log(width / height) - math.log(grid[1] / grid[0])), -grid[0]))
        tile = self._scaled(max(round(width / grid[1]), 1), max(round(height / grid[0]), 1))
        return self.with_views(self.stretching(tile, grid) + whole, grid)

    def _scaled(self, width: int, height: int) -> Grid:
        aspect = width / height
        height = int(self.resolution / math.sqrt(aspect))
        return max(round(height / self.tile[1]), 1), max(round(int(height * aspect) / self.tile[0]), 1)

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in range(self.most - 1, 0, -1):
            yield replace(self, most=most)

    def most_patches(self) -> int:
        # Rounding the short edge up at most doubles the area, unless that edge is under half of a merged patch.
        side = self.resolution / self.tile[0]
        return int(max(2 * side**2, side * math.sqrt(max(self.ratio_limit, self.most))) + side + 1)
