"""The rules of towers that take a picture of any size. Each rounds as the model's processor does."""

import math

from visionbridge.bundle.rules import Area, Box, Filled, Native, Quarters
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.geometry.plans import Cut, Plan, Resize, Restart, Span, Step, stretch, with_longer_edge


def _whole(rule: Native, columns: int, rows: int) -> Plan:
    resize = stretch((columns * rule.tile[0], rows * rule.tile[1]), rule.filter)
    return Plan(rule.tile, (resize, Cut(rows, columns)), (rows, columns), native=True)


def _too_thin(width: int, height: int, cause: str) -> VisionBridgeError:
    return VisionBridgeError(f"A {width} x {height} image is too thin for this model, {cause}. Pad or crop it.")


def area(rule: Area, width: int, height: int) -> Plan:
    if max(width, height) / min(width, height) > rule.ratio_limit:
        raise _too_thin(width, height, f"which takes proportions of up to {rule.ratio_limit} to 1")
    side = rule.tile[0]
    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > rule.most:
        excess = math.sqrt(height * width / rule.most)
        columns, rows = (max(math.floor(edge / excess / side), 1) for edge in (width, height))
    elif columns * rows * side**2 < rule.least:
        lack = math.sqrt(rule.least / (height * width))
        columns, rows = (math.ceil(edge * lack / side) for edge in (width, height))
    return _whole(rule, columns, rows)


def box(rule: Box, width: int, height: int) -> Plan:
    excess = max(width / rule.box[0], height / rule.box[1], 1)
    size = math.floor(width / excess), math.floor(height / excess)
    if not all(size):
        raise _too_thin(width, height, "which would shrink its short edge to nothing")
    return _whole(rule, -(-size[0] // rule.tile[0]), -(-size[1] // rule.tile[1]))


def filled(rule: Filled, width: int, height: int) -> Plan:
    side = rule.tile[0]
    scale = math.sqrt(rule.cells * side**2 / (height * width))
    columns, rows = (math.floor(scale * edge / side) for edge in (width, height))
    if not rows:
        columns, rows = min(width // height, rule.cells), 1
    elif not columns:
        columns, rows = 1, min(height // width, rule.cells)
    return _whole(rule, columns, rows)


def quarters(rule: Quarters, width: int, height: int) -> Plan:
    boxes = [(0, 0, width, height)]
    if rule.split:
        x, y = width // 2, height // 2
        if not (x and y):
            raise _too_thin(width, height, "which cuts it into quarters")
        boxes[:0] = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
    steps: list[Step] = []
    for part in boxes:
        size = part[2] - part[0], part[3] - part[1]
        if max(size) > rule.longest_edge:
            size = with_longer_edge(size, rule.longest_edge)
        edges = (max(edge, rule.shortest_edge) for edge in size)
        across, down = (Span(edge, 0, edge - edge % cell) for edge, cell in zip(edges, rule.tile, strict=True))
        cut = Cut(down.kept // rule.tile[1], across.kept // rule.tile[0])
        steps += [Restart(None if part == boxes[-1] else part), Resize(across, down, rule.filter), cut]
    return Plan(rule.tile, tuple(steps), (2, 2) if rule.split else (0, 0), native=True)
