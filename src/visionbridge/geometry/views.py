"""What the rules share that make views of different sizes: a grid of tiles, and the whole image beside them."""

from typing import ClassVar

from visionbridge.geometry.closest_ratio import closest_of, grids_of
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
    across, down = closest_of(grids_of(fewest, most), width, height, tile_pixels)
    return down, across
