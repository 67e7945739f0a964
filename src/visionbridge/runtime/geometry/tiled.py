"""The rules of towers that take tiles of one size."""

import math

from visionbridge.bundle.records import Size
from visionbridge.bundle.rules import BestFit, ClosestRatio, FixedSize, Tiles
from visionbridge.runtime.geometry.plans import (
    Cut,
    Pad,
    Plan,
    Resize,
    Restart,
    Span,
    Step,
    Unpadding,
    stretch,
    with_longer_edge,
)


def _centred(inner: Size, outer: Size, fill: tuple[int, int, int]) -> Pad:
    return Pad(outer, (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, fill)


def fixed_size(rule: FixedSize, width: int, height: int) -> Plan:
    steps: list[Step] = []
    if rule.square_fill is not None and width != height:
        side = max(width, height)
        steps.append(_centred((width, height), (side, side), rule.square_fill))
        width = height = side
    if isinstance(rule.resize, int):
        longer = int(rule.resize * max(width, height) / min(width, height))
        size = (rule.resize, longer) if width <= height else (longer, rule.resize)
    else:
        size = rule.resize
    whole = round if rule.even_crop else math.floor
    x, y = (Span(n, whole(max(n - tile, 0) / 2), min(n, tile)) for n, tile in zip(size, rule.tile, strict=True))
    if rule.tall_first and height - size[1] > 2 * max(width - size[0], 0):
        steps += [Resize(Span(width, 0, width), y, rule.filter), Resize(x, Span(y.kept, 0, y.kept), rule.filter)]
    else:
        steps.append(Resize(x, y, rule.filter))
    if (x.kept, y.kept) != rule.tile:
        steps.append(_centred((x.kept, y.kept), rule.tile, (0, 0, 0)))
    return Plan(rule.tile, (*steps, Cut()))


def tiles(rule: Tiles, width: int, height: int) -> Plan:
    steps: list[Step] = []
    size = width, height
    if rule.longest_edge is not None:
        new_width, new_height = with_longer_edge(size, rule.longest_edge)
        if width >= height:
            size = new_width, max(new_height + new_height % 2, 1)
        else:
            size = max(new_width + new_width % 2, 1), new_height
        if max(size) > rule.edge_limit:
            new_width, new_height = with_longer_edge(size, rule.edge_limit)
            size = max(new_width, 1), max(new_height, 1)
        steps.append(stretch(size, rule.filter))
    grid = 0, 0
    side = rule.tile[0]
    if rule.split and max(size) > side:
        covering = with_longer_edge(size, math.ceil(max(size) / side) * side)
        columns, rows = (max(math.ceil(edge / side), 1) for edge in covering)
        grid = rows, columns
        steps += [stretch((columns * side, rows * side), rule.filter), Cut(rows, columns)]
    return Plan(rule.tile, (*steps, stretch(rule.tile, rule.filter), Cut()), grid)


def closest_ratio(rule: ClosestRatio, width: int, height: int) -> Plan:
    grids = [(across, down) for across in range(1, rule.most + 1) for down in range(1, rule.most // across + 1)]
    nearest, (columns, rows) = math.inf, (1, 1)
    for across, down in sorted((grid for grid in grids if math.prod(grid) >= rule.fewest), key=math.prod):
        distance = abs(width / height - across / down)
        # Of two grids with the same proportions, the larger, if the image has half the pixels to fill it.
        if distance < nearest or (distance == nearest and 2 * width * height > math.prod(rule.tile) * across * down):
            nearest, columns, rows = distance, across, down
    whole = stretch(rule.tile, rule.filter), Cut()
    if columns * rows == 1:
        return Plan(rule.tile, whole)
    canvas = stretch((columns * rule.tile[0], rows * rule.tile[1]), rule.filter)
    return Plan(rule.tile, (canvas, Cut(rows, columns), Restart(), *whole), (rows, columns))


def best_fit(rule: BestFit, width: int, height: int) -> Plan:
    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

    canvas = max(rule.canvases, key=merit)
    across, down = canvas[0] / width, canvas[1] / height
    if across < down:
        size = canvas[0], min(math.ceil(height * across), canvas[1])
    else:
        size = min(math.ceil(width * down), canvas[0]), canvas[1]
    grid = canvas[1] // rule.tile[1], canvas[0] // rule.tile[0]
    steps = stretch(size, rule.filter), _centred(size, canvas, (0, 0, 0)), Cut(*grid)
    whole = Restart(), stretch(rule.tile, rule.filter), Cut()
    return Plan(rule.tile, (*steps, *whole), grid, unpadding=Unpadding((width, height), rule.most_tiles))
