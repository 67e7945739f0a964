"""The rule of Gemma 4."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import (
    PreprocessingPlan,
)
from visionbridge.geometry.rule import NativeRule, Rule
from visionbridge.records import Positive


class Filled(NativeRule, frozen=True, tag="filled"):
    """Scale up or down to as many whole merged patches as fit a budget."""

    cells: Positive
    """The budget, in merged patches."""
    budgets: tuple[Positive, ...] = ()
    """Every budget that the model was trained on."""

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_square_tile()

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        side = self.tile[0]
        scale = math.sqrt(self.cells * side**2 / (height * width))
        columns, rows = (math.floor(scale * edge / side) for edge in (width, height))
        if not rows:
            columns, rows = min(width // height, self.cells), 1
        elif not columns:
            columns, rows = 1, min(height // width, self.cells)
        return self.stretched_to(columns, rows)

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for budget in sorted(self.budgets, reverse=True):
            if budget < self.cells:
                yield replace(self, cells=budget)

    def most_patches(self) -> int:
        return self.cells
