"""Geometry rules: from an image's size alone, the steps that make its tiles. The CPU and the GPU follow one plan."""

import math
from dataclasses import dataclass
from functools import lru_cache

from visionbridge.bundle.manifest import Filter, FixedSize, Geometry, Size, Tiles
from visionbridge.errors import VisionBridgeError

_MAX_PADDED_PIXELS = 250_000_000
_LONGEST_WHOLE_SPAN = 8192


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


Step = Resize | Pad | Cut


@dataclass(frozen=True)
class Plan:
    tile: Size
    steps: tuple[Step, ...]
    grid: tuple[int, int] = (0, 0)

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] + 1


@lru_cache(maxsize=1024)
def plan_image(geometry: Geometry, width: int, height: int) -> Plan:
    if width < 1 or height < 1:
        raise VisionBridgeError(f"An image must be at least 1 x 1 pixels, and this is {width} x {height}.")
    if isinstance(geometry, FixedSize):
        return _fixed(geometry, width, height)
    return _tiles(geometry, width, height)


def _stretch(size: Size, filter: Filter) -> Resize:
    return Resize(Span(size[0], 0, size[0]), Span(size[1], 0, size[1]), filter)


def _centred(inner: Size, outer: Size, fill: tuple[int, int, int]) -> Pad:
    return Pad(outer, (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, fill)


def _fixed(rule: FixedSize, width: int, height: int) -> Plan:
    steps: list[Step] = []
    if rule.square_fill is not None and width != height:
        side = max(width, height)
        if side * side > _MAX_PADDED_PIXELS:
            raise VisionBridgeError(
                f"A {width} x {height} image is too long for this model, which pads it to a square."
            )
        steps.append(_centred((width, height), (side, side), rule.square_fill))
        width = height = side
    if isinstance(rule.resize, int):
        longer = int(rule.resize * max(width, height) / min(width, height))
        size = (rule.resize, longer) if width <= height else (longer, rule.resize)
    else:
        size = rule.resize
    x, y = (Span(full, max(full - tile, 0) // 2, min(full, tile)) for full, tile in zip(size, rule.tile, strict=True))
    steps.append(Resize(x, y, rule.filter))
    if (x.kept, y.kept) != rule.tile:
        steps.append(_centred((x.kept, y.kept), rule.tile, (0, 0, 0)))
    return Plan(rule.tile, (*steps, Cut()))


def _with_longer_edge(size: Size, edge: int) -> tuple[int, int]:
    # The order of these floating-point operations decides the rounding, and so must be the processor's.
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)


def _tiles(rule: Tiles, width: int, height: int) -> Plan:
    steps: list[Step] = []
    size = width, height
    if rule.longest_edge is not None:
        new_width, new_height = _with_longer_edge(size, rule.longest_edge)
        if width >= height:
            size = new_width, max(new_height + new_height % 2, 1)
        else:
            size = max(new_width + new_width % 2, 1), new_height
        if max(size) > rule.edge_limit:
            new_width, new_height = _with_longer_edge(size, rule.edge_limit)
            size = max(new_width, 1), max(new_height, 1)
        steps.append(_stretch(size, rule.filter))
    grid = 0, 0
    side = rule.tile[0]
    if rule.split and max(size) > side:
        covering = _with_longer_edge(size, math.ceil(max(size) / side) * side)
        columns, rows = (max(math.ceil(edge / side), 1) for edge in covering)
        grid = rows, columns
        steps += [_stretch((columns * side, rows * side), rule.filter), Cut(rows, columns)]
    return Plan(rule.tile, (*steps, _stretch(rule.tile, rule.filter), Cut()), grid)
