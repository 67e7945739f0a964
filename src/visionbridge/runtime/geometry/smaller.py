"""The lower resolutions and smaller tilings that a model was trained to see."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.bundle import rules


def smaller_rules(rule: rules.Geometry, width: int, height: int, max_tokens: int) -> Iterator[rules.Geometry]:
    """Largest first. Those that cannot fit `max_tokens` may be left out."""
    side = rule.tile[0]
    if isinstance(rule, rules.Tiles):
        for across in range(math.ceil(min(rule.longest_edge or max(width, height), rule.edge_limit) / side) - 1, 0, -1):
            yield replace(rule, longest_edge=across * side)
    elif isinstance(rule, rules.ClosestRatio):
        for most in range(rule.most - 1, 0, -1):
            yield replace(rule, fewest=min(rule.fewest, most), most=most)
    elif isinstance(rule, rules.BestFit):
        for most in sorted(set(map(math.prod, rule.canvases)), reverse=True)[1:]:
            yield replace(rule, canvases=tuple(canvas for canvas in rule.canvases if math.prod(canvas) <= most))
        yield rule.several or rules.FixedSize(rule.tile, rule.filter, rule.tile)
    elif isinstance(rule, rules.Area):
        for cells in range(min(max_tokens, rule.most // side**2), 0, -1):
            yield replace(rule, least=min(rule.least, cells * side**2), most=cells * side**2)
    elif isinstance(rule, rules.Box):
        for cells in range(min(max_tokens, max(rule.box) // side), 0, -1):
            yield replace(rule, box=(min(rule.box[0], cells * side), min(rule.box[1], cells * side)))
    elif isinstance(rule, rules.Filled):
        yield from (replace(rule, cells=cells) for cells in sorted(rule.budgets, reverse=True) if cells < rule.cells)
    elif isinstance(rule, rules.Quarters):
        yield replace(rule, split=False)
