"""The rule of Pixtral, Mistral 3 and LightOnOCR."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from visionbridge.geometry.plans import (
    PreprocessingPlan,
)
from visionbridge.geometry.rule import NativeRule, Rule, SymbolicShape, too_thin
from visionbridge.records import Ceiling, Count

if TYPE_CHECKING:
    import numpy as np


class Box(NativeRule, frozen=True, tag="box"):
    """Shrink to fit a box, and round each edge up to whole merged patches."""

    box: tuple[Ceiling, Ceiling]
    """Width, height."""
    merge: Count = 1
    """If above 1, `tile` is one patch, and each square of this many along an edge gives an embedding.

    The tower attends to the patches that are left over at the right and the bottom, but they give no embedding.
    """

    def check(self, embeddings_per_item: int | None) -> None:
        if self.merge > 1 and embeddings_per_item is not None:
            raise ValueError("with merge, the output must have an embedding for each square of patches")

    @property
    def gives_one_item(self) -> bool:
        """A video's embeddings are counted by its frames' tiles, so a rule that merges those cannot size frames."""
        return self.merge == 1

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        excess = max(width / self.box[0], height / self.box[1], 1)
        size = math.floor(width / excess), math.floor(height / excess)
        if not all(size):
            raise too_thin(width, height, "which would shrink its short edge to nothing")
        columns, rows = (max(-(-edge // tile), self.merge) for edge, tile in zip(size, self.tile, strict=True))
        return dataclasses.replace(self.stretched_to(columns, rows), grid=(rows // self.merge, columns // self.merge))

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        return super().graph_inputs() | ({"groups": ("groups", self.merge**2)} if self.merge > 1 else {})

    def tables(self, rows: int, columns: int) -> "dict[str, np.ndarray]":
        """`groups` has the indices of each embedding's patches."""
        import numpy as np  # not above, since `inspect` reads rules and has no other use for it

        tables, merge = super().tables(rows, columns), self.merge
        if merge > 1:
            indices = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
            whole = indices[: rows - rows % merge, : columns - columns % merge]
            tables["groups"] = whole.reshape(rows // merge, merge, -1, merge).swapaxes(1, 2).reshape(-1, merge**2)
        return tables

    def table_axes(self, tokens: int) -> dict[str, tuple[int, int]]:
        most = max(tokens // self.merge**2, 1)
        return {"groups": (-(-most // 2), most)} if self.merge > 1 else {}

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        side = self.tile[0] * self.merge
        for patches in range(min(max_tokens, max(self.box) // side), 0, -1):
            yield replace(self, box=(min(self.box[0], patches * side), min(self.box[1], patches * side)))

    def most_patches(self) -> int:
        return math.prod(max(-(-edge // tile), self.merge) for edge, tile in zip(self.box, self.tile, strict=True))
