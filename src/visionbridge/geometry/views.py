"""What the rules share that make views of different sizes: a grid of tiles, and the whole image beside them."""

import math
from typing import ClassVar

from visionbridge.geometry.plans import Cut, PreprocessingPlan, Restart, Step, stretch
from visionbridge.geometry.rule import NativeRule

Grid = tuple[int, int]
"""Rows, columns."""


class ViewsRule(NativeRule, frozen=True):
    """Each view is a picture for a native tower, which gives an embedding for each of its merged patches."""

    has_views: ClassVar[bool] = True
    overview_first: ClassVar[bool] = False
    """The LLM reads the whole image before the tiles."""

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_square_tile()
        if embeddings_per_item is not None:
            raise ValueError("the output must have an embedding for each merged patch under this rule")

    @property
    def gives_one_item(self) -> bool:
        return False

    def stretching(self, view: Grid, grid: Grid = (1, 1)) -> tuple[Step, ...]:
        """The steps that stretch the image to a grid of views, each of which is `view` merged patches."""
        size = grid[1] * view[1] * self.tile[0], grid[0] * view[0] * self.tile[1]
        return Restart(), stretch(size, self.filter), Cut(*view, *grid)

    def with_views(self, steps: tuple[Step, ...], grid: Grid = (0, 0)) -> PreprocessingPlan:
        """`steps` make the tiles of `grid`, if there are any, and then the whole image."""
        return PreprocessingPlan(self.tile, steps, grid, native=True, views=True, overview_first=self.overview_first)


def closest_grid(width: int, height: int, tile_pixels: int, fewest: int, most: int) -> Grid:
    """The grid of `fewest` to `most` tiles whose proportions are nearest to the image's."""
    grids = [(down, across) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    nearest, best = math.inf, (1, 1)
    for down, across in sorted((grid for grid in grids if math.prod(grid) >= fewest), key=math.prod):
        distance = abs(width / height - across / down)
        # Of two grids with the same proportions, the larger, if the image has half the pixels to fill it.
        if distance < nearest or (distance == nearest and 2 * width * height > tile_pixels * across * down):
            nearest, best = distance, (down, across)
    return best
