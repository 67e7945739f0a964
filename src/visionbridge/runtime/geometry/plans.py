"""A plan: the steps that make an image's tiles. The CPU and the GPU follow the same one."""

import math
from dataclasses import dataclass
from functools import cached_property

from visionbridge.bundle.records import Size
from visionbridge.bundle.rules import Filter

_LONGEST_WHOLE_SPAN = 8192
# Rows are resampled only if that shrinks each edge by more than this.
_WORTH_SHRINKING = 1.1


@dataclass(frozen=True)
class Span:
    """Along one axis: resample to `length` pixels, and keep `kept` of them from `start`."""

    length: int
    start: int
    kept: int

    @property
    def computed(self) -> "Span":
        """What to resample before cutting `self` out. The precision of fixed-point weights depends on the largest of
        them all, so only the whole is exact; but the whole of a very thin image, enlarged, would not fit in memory."""
        return Span(self.length, 0, self.length) if self.length <= _LONGEST_WHOLE_SPAN else self


@dataclass(frozen=True)
class Resize:
    """Horizontally and then vertically, rounding to 8 bits after each, as Pillow and torchvision do."""

    x: Span
    y: Span
    filter: Filter


@dataclass(frozen=True)
class Pad:
    size: Size
    left: int
    top: int
    fill: tuple[int, int, int]


@dataclass(frozen=True)
class Cut:
    """Cut the image as it now is into tiles, row by row."""

    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class Restart:
    """Go back to the image as it was given, or to a part of it: left, top, right, bottom."""

    box: tuple[int, int, int, int] | None = None


Step = Resize | Pad | Cut | Restart


@dataclass(frozen=True)
class Lines:
    """Of the map of a grid's rows: the margins to drop, and the lines and columns to resample the rest to."""

    top: int
    left: int
    shape: tuple[int, int]


@dataclass(frozen=True)
class Unpadding:
    image: Size
    most_tiles: int | None

    def lines(self, grid: tuple[int, int], side: int) -> Lines:
        """`side` is the number of rows along a tile's edge. The arithmetic is the model's, rounding and all."""
        (width, height), lines, columns = self.image, grid[0] * side, grid[1] * side
        top = left = 0
        if width / height > columns / lines:
            top = (lines - int(round(height * (columns / width), 7))) // 2
        else:
            left = (columns - int(round(width * (lines / height), 7))) // 2
        lines, columns = lines - 2 * top, columns - 2 * left
        if self.most_tiles and (ratio := math.sqrt(lines * columns / (self.most_tiles * side**2))) > _WORTH_SHRINKING:
            lines, columns = int(lines // ratio), int(columns // ratio)
        return Lines(top, left, (lines, columns))


@dataclass(frozen=True)
class Plan:
    tile: Size
    steps: tuple[Step, ...]
    grid: tuple[int, int] = (0, 0)
    """As `ImageFeatures.grid`."""
    native: bool = False
    """Each cut makes one item for the tower. Otherwise each tile is one."""
    unpadding: Unpadding | None = None

    @cached_property
    def cuts(self) -> tuple[Cut, ...]:
        return tuple(step for step in self.steps if isinstance(step, Cut))

    @cached_property
    def tiles(self) -> int:
        return sum(cut.rows * cut.columns for cut in self.cuts)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.tiles, self.tile[1], self.tile[0], 3


def stretch(size: Size, filter: Filter) -> Resize:
    return Resize(Span(size[0], 0, size[0]), Span(size[1], 0, size[1]), filter)


def with_longer_edge(size: Size, edge: int) -> tuple[int, int]:
    # The order of these floating-point operations decides the rounding, and so must be the processor's.
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)
