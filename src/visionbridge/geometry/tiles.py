"""The rule of Idefics3 and SmolVLM."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import (
    Cut,
    PreprocessingPlan,
    Step,
    stretch,
    with_longer_edge,
)
from visionbridge.geometry.rule import Rule, TiledRule
from visionbridge.records import Ceiling, Positive


class Tiles(TiledRule, frozen=True, tag="tiles"):
    """Scale the longer edge, stretch to a whole grid of square tiles, and add the whole image as a last tile."""

    longest_edge: Positive | None
    edge_limit: Ceiling
    split: bool

    def check(self, embeddings_per_item: int | None) -> None:
        super().check(embeddings_per_item)
        self._require_square_tile()

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        steps: list[Step] = []
        size = width, height
        if self.longest_edge is not None:
            new_width, new_height = with_longer_edge(size, self.longest_edge)
            if width >= height:
                size = new_width, max(new_height + new_height % 2, 1)
            else:
                size = max(new_width + new_width % 2, 1), new_height
            if max(size) > self.edge_limit:
                new_width, new_height = with_longer_edge(size, self.edge_limit)
                size = max(new_width, 1), max(new_height, 1)
            steps.append(stretch(size, self.filter))
        grid = 0, 0
        side = self.tile[0]
        if self.split and max(size) > side:
            covering = with_longer_edge(size, math.ceil(max(size) / side) * side)
            columns, rows = (max(math.ceil(edge / side), 1) for edge in covering)
            grid = rows, columns
            steps += [stretch((columns * side, rows * side), self.filter), Cut(rows, columns)]
        return PreprocessingPlan(self.tile, (*steps, stretch(self.tile, self.filter), Cut()), grid)

    @property
    def gives_one_item(self) -> bool:
        return not self.split

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        side, longest = self.tile[0], min(self.longest_edge or max(width, height), self.edge_limit)
        for across in range(math.ceil(longest / side) - 1, 0, -1):
            yield replace(self, longest_edge=across * side)

    def usual_tiles(self) -> int:
        if not self.split or self.longest_edge is None:
            return super().usual_tiles()
        across = math.ceil(self.longest_edge / self.tile[0])
        return across * math.ceil(across * 3 / 4) + 1
