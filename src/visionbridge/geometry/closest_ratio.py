"""The rule of InternVL."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import (
    Cut,
    PreprocessingPlan,
    Restart,
    stretch,
)
from visionbridge.geometry.rule import Rule, TiledRule
from visionbridge.records import Count


class ClosestRatio(TiledRule, frozen=True, tag="closest_ratio"):
    """Stretch to the grid of tiles whose proportions are nearest, and add the whole image as a last tile."""

    fewest: Count
    most: Count

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        grids = [(across, down) for across in range(1, self.most + 1) for down in range(1, self.most // across + 1)]
        nearest, (columns, rows) = math.inf, (1, 1)
        for across, down in sorted((grid for grid in grids if math.prod(grid) >= self.fewest), key=math.prod):
            distance = abs(width / height - across / down)
            # Of two grids with the same proportions, the larger, if the image has half the pixels to fill it.
            if distance < nearest or (
                distance == nearest and 2 * width * height > math.prod(self.tile) * across * down
            ):
                nearest, columns, rows = distance, across, down
        whole = stretch(self.tile, self.filter), Cut()
        if columns * rows == 1:
            return PreprocessingPlan(self.tile, whole)
        canvas = stretch((columns * self.tile[0], rows * self.tile[1]), self.filter)
        return PreprocessingPlan(self.tile, (canvas, Cut(rows, columns), Restart(), *whole), (rows, columns))

    @property
    def gives_one_item(self) -> bool:
        return self.most == 1

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in range(self.most - 1, 0, -1):
            yield replace(self, fewest=min(self.fewest, most), most=most)

    def usual_tiles(self) -> int:
        return self.most + 1
