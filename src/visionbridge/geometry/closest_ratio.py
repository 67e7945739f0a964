"""The rule of InternVL, Aya Vision, GOT-OCR2 and Granite Docling."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from visionbridge.geometry.plans import (
    Cut,
    PreprocessingPlan,
    Restart,
    stretch,
)
from visionbridge.geometry.rule import Rule, TiledRule
from visionbridge.records import LARGEST_LENGTH, Count, Record, Size

_Ratio = Annotated[float, Meta(ge=0, le=LARGEST_LENGTH)]


def grids_of(fewest: int, most: int) -> list[Size]:
    """The columns and rows of every grid with this many tiles: the smallest first, and of those the narrowest."""
    grids = [(across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    return sorted((grid for grid in grids if math.prod(grid) >= fewest), key=math.prod)


def closest_of(grids: Iterable[Size], width: int, height: int, tile_pixels: int) -> Size:
    """The grid whose proportions are nearest to the image's."""
    nearest, chosen = math.inf, (1, 1)
    for across, down in grids:
        distance = abs(width / height - across / down)
        # Of two grids with the same proportions, the larger, if the image has half the pixels to fill it.
        if distance < nearest or (distance == nearest and 2 * width * height > tile_pixels * across * down):
            nearest, chosen = distance, (across, down)
    return chosen


class Spreads(Record, frozen=True):
    """Another limit on tiles for wide pages, such as a newspaper's spread. A bound of 0 is no bound."""

    most: Count
    wider_than: _Ratio = 0
    widest: _Ratio = 0
    """These two bound the image's width over its height."""
    shrunk_below: _Ratio = 0
    """The usual grid must scale the image's width by less than this."""


class ClosestRatio(TiledRule, frozen=True, tag="closest_ratio"):
    """Stretch to the grid of tiles whose proportions are nearest, and add the whole image as a last tile."""

    fewest: Count
    most: Count
    longest_side: Count | None = None
    """The most tiles in a row or a column."""
    spreads: Spreads | None = None

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        columns, rows = self._grid(width, height, self._most_for(width, height))
        whole = stretch(self.tile, self.filter), Cut()
        if columns * rows == 1:
            return PreprocessingPlan(self.tile, whole)
        canvas = stretch((columns * self.tile[0], rows * self.tile[1]), self.filter)
        return PreprocessingPlan(self.tile, (canvas, Cut(rows, columns), Restart(), *whole), (rows, columns))

    def _grid(self, width: int, height: int, most: int) -> Size:
        grids = (grid for grid in grids_of(self.fewest, most) if max(grid) <= (self.longest_side or most))
        return closest_of(grids, width, height, math.prod(self.tile))

    def _most_for(self, width: int, height: int) -> int:
        spreads = self.spreads
        if spreads is None or not spreads.wider_than < width / height <= (spreads.widest or math.inf):
            return self.most
        scale = self._grid(width, height, self.most)[0] * self.tile[0] / width
        return spreads.most if scale < (spreads.shrunk_below or math.inf) else self.most

    @property
    def gives_one_item(self) -> bool:
        return self.most == 1 and self.spreads is None

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in range(self._most_for(width, height) - 1, 0, -1):
            yield replace(self, fewest=min(self.fewest, most), most=most, spreads=None)

    def usual_tiles(self) -> int:
        return self.most + 1
