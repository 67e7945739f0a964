"""The geometry rules that a manifest can name. runtime.geometry applies them."""

from typing import Annotated, Literal

from msgspec import Meta

from visionbridge.bundle.records import Positive, Record, Size

Filter = Literal["bilinear", "bicubic", "lanczos"]


class _Rule(Record, frozen=True, tag_field="rule"):
    tile: Size
    filter: Filter


class FixedSize(_Rule, frozen=True, tag="fixed"):
    """One tile to an image: pad to a square, resize, then cut out the centre."""

    resize: int | Size  # not Positive: msgspec crashes on a union of a constrained number and a fixed tuple
    """The shorter edge's new length, or the exact size."""
    square_fill: tuple[int, int, int] | None = None
    even_crop: bool = False
    """A margin that is not whole is rounded to even, as torchvision does, rather than down."""
    tall_first: bool = False
    """The height is resampled first if it shrinks, and by over twice as many pixels as the width, as in Pillow 13."""


class Tiles(_Rule, frozen=True, tag="tiles"):
    """Scale the longer edge, stretch to a whole grid of square tiles, and add the whole image as a last tile."""

    longest_edge: Positive | None
    edge_limit: Positive
    split: bool


class ClosestRatio(_Rule, frozen=True, tag="closest_ratio"):
    """Stretch to the grid of tiles whose proportions are nearest, and add the whole image as a last tile."""

    fewest: Positive
    most: Positive


class BestFit(_Rule, frozen=True, tag="best_fit"):
    """Fit the image into the canvas that keeps most of it, cut that into tiles, and add the whole image.

    Each tile's last row is the newline row. The padding's rows are dropped, and a newline ends each line.
    """

    canvases: Annotated[tuple[Size, ...], Meta(min_length=1)]
    most_tiles: Positive | None = None
    """Beyond this many tiles' worth, the rows are resampled to it."""
    several: FixedSize | None = None
    """The rule for an image that shares its prompt with others."""


class Native(_Rule, frozen=True):
    """The tower takes a whole picture at once, as a sequence of small tiles: its cells."""


class Area(Native, frozen=True, tag="area"):
    """Round each edge to whole cells, within bounds on the number of pixels."""

    least: Positive
    most: Positive
    ratio_limit: Positive
    window: Positive | None = None
    """The edge of an attention window, in cells."""
    merge: Positive = 2
    """The edge of a cell, in patches."""


class Box(Native, frozen=True, tag="box"):
    """Shrink to fit a box, and round each edge up to whole cells."""

    box: Size


class Filled(Native, frozen=True, tag="filled"):
    """Scale up or down to as many whole cells as fit a budget."""

    cells: Positive
    budgets: tuple[Positive, ...] = ()
    """Every budget that the model was trained on."""


class Quarters(Native, frozen=True, tag="quarters"):
    """Bound both edges of the image, and with `split` of its four quarters before it. Partial cells are dropped."""

    shortest_edge: Positive
    longest_edge: Positive
    split: bool


Geometry = FixedSize | Tiles | ClosestRatio | BestFit | Area | Box | Filled | Quarters
