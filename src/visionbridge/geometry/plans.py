"""A preprocessing plan: the steps that make an image's tiles. The CPU and the GPU follow the same one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from visionbridge.records import Size

Filter = Literal["bilinear", "bicubic", "lanczos"]
_LONGEST_WHOLE_SPAN = 8192
# Embeddings are resampled only if that shrinks each edge by more than this.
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
    down: int = 1
    across: int = 1
    """The image is a grid of this many pictures, and each is cut in turn into `rows` and `columns` of its own."""


@dataclass(frozen=True)
class Restart:
    """Go back to the image as it was given, or to a part of it: left, top, right, bottom."""

    box: tuple[int, int, int, int] | None = None


Step = Resize | Pad | Cut | Restart


@dataclass(frozen=True)
class KeptRegion:
    """The margins to drop from a grid of embeddings, and the rows and columns to resample the rest to."""

    top: int
    left: int
    shape: tuple[int, int]


@dataclass(frozen=True)
class Unpadding:
    """How to drop the embeddings of the padding that was put around an image."""

    image: Size
    most_tiles: int | None
    truncates: bool = False

    def kept(self, grid: tuple[int, int], side: int) -> KeptRegion:
        """`side` is the number of embeddings along a tile's edge. The arithmetic is the model's, rounding and all."""
        (width, height), rows, columns = self.image, grid[0] * side, grid[1] * side
        top = left = 0
        if width / height > columns / rows:
            top = (rows - self._whole_part(height * (columns / width))) // 2
        else:
            left = (columns - self._whole_part(width * (rows / height))) // 2
        rows, columns = rows - 2 * top, columns - 2 * left
        if self.most_tiles and (ratio := math.sqrt(rows * columns / (self.most_tiles * side**2))) > _WORTH_SHRINKING:
            rows, columns = int(rows // ratio), int(columns // ratio)
        return KeptRegion(top, left, (rows, columns))

    def _whole_part(self, length: float) -> int:
        return int(length if self.truncates else round(length, 7))


@dataclass(frozen=True)
class PreprocessingPlan:
    tile: Size
    steps: tuple[Step, ...]
    grid: tuple[int, int] = (0, 0)
    """As `ImageFeatures.grid`."""
    native: bool = False
    """The tiles are merged patches, and each cut makes one item of a batch. Otherwise each tile is one item."""
    unpadding: Unpadding | None = None
    frames: int = 1
    """If over 1, the image is this many frames above one another, and all of its cuts make one item."""
    views: bool = False
    """The pictures are the tiles of `grid` and then any whole image, and each merged patch gives an embedding."""
    overview_first: bool = False
    """The LLM reads the last of the views first."""

    @cached_property
    def cuts(self) -> tuple[Cut, ...]:
        """One for each picture."""
        cuts = (step for step in self.steps if isinstance(step, Cut))
        return tuple(Cut(cut.rows, cut.columns) for cut in cuts for _ in range(cut.down * cut.across))

    @property
    def tile_tokens(self) -> int:
        """As `ImageFeatures.tile_tokens`."""
        return self.cuts[0].rows * self.cuts[0].columns if self.views and self.grid[0] else 0

    @cached_property
    def tiles(self) -> int:
        return sum(cut.rows * cut.columns for cut in self.cuts)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.tiles, self.tile[1], self.tile[0], 3


def for_stacked_frames(plan: PreprocessingPlan, size: Size, frames: int) -> PreprocessingPlan:
    """From the plan for one frame of this size, that for an image in which several are above one another."""
    if frames == 1:
        return plan
    boxes = [(0, index * size[1], size[0], (index + 1) * size[1]) for index in range(frames)]
    return replace(plan, steps=tuple(step for box in boxes for step in (Restart(box), *plan.steps)), frames=frames)


def stretch(size: Size, filter: Filter) -> Resize:
    return Resize(Span(size[0], 0, size[0]), Span(size[1], 0, size[1]), filter)


def centred(inner: Size, outer: Size, fill: tuple[int, int, int]) -> Pad:
    return Pad(outer, (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, fill)


def with_longer_edge(size: Size, edge: int) -> tuple[int, int]:
    # The order of these floating-point operations decides the rounding, and so must be the processor's.
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)
