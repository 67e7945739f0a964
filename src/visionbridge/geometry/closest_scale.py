"""The rule of Command A Vision and Llama 4."""

import math
from collections.abc import Iterator
from ctypes import c_float

from msgspec.structs import replace

from visionbridge.geometry.closest_ratio import grids_of
from visionbridge.geometry.plans import Cut, Pad, PreprocessingPlan, Restart, Step, stretch
from visionbridge.geometry.rule import Rule, TiledRule
from visionbridge.records import Count, Size


class ClosestScale(TiledRule, frozen=True, tag="closest_scale"):
    """Take the grid that holds the image with the least to spare or, if none holds it, the one that shrinks it least.

    Stretch the image to that grid, and add the whole image as a last tile if there are several.
    """

    most: Count
    padded: bool = False
    """Keep the image's proportions, enlarge it only up to one tile, and fill the right and the bottom with black."""

    def check(self, embeddings_per_item: int | None) -> None:
        super().check(embeddings_per_item)
        self._require_square_tile()

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        side = self.tile[0]

        def cost(grid: Size) -> tuple[bool, float]:
            scale = min(grid[0] * side / width, grid[1] * side / height)
            return scale < 1, -scale if scale < 1 else scale

        columns, rows = min(grids_of(1, self.most), key=cost)
        canvas = columns * side, rows * side
        steps: list[Step] = [stretch(self._fitted(width, height, canvas) if self.padded else canvas, self.filter)]
        if self.padded:
            steps.append(Pad(canvas, 0, 0, (0, 0, 0)))
        if columns * rows == 1:
            return PreprocessingPlan(self.tile, (*steps, Cut()))
        whole = Restart(), stretch(self.tile, self.filter), Cut()
        return PreprocessingPlan(self.tile, (*steps, Cut(rows, columns), *whole), (rows, columns))

    def _fitted(self, width: int, height: int, canvas: Size) -> Size:
        box = min(max(width, self.tile[0]), canvas[0]), min(max(height, self.tile[1]), canvas[1])

        def rounded(value: float) -> float:
            """The processor works in float32 if the image must shrink, and in float64 if not."""
            return c_float(value).value if box[0] < width or box[1] < height else value

        across, down = rounded(box[0] / width), rounded(box[1] / height)
        if across < down:
            return box[0], max(min(math.floor(rounded(height * across)), box[1]), 1)
        return max(min(math.floor(rounded(width * down)), box[0]), 1), box[1]

    @property
    def gives_one_item(self) -> bool:
        return self.most == 1

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in range(self.most - 1, 0, -1):
            yield replace(self, most=most)

    def usual_tiles(self) -> int:
        return self.most + 1
