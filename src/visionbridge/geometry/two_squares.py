"""The rule of DeepSeek-OCR 2."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from visionbridge.geometry.plans import Cut, PreprocessingPlan, Restart, centred, stretch
from visionbridge.geometry.rule import Rule, SymbolicShape, too_thin
from visionbridge.geometry.views import ViewsRule, closest_grid
from visionbridge.records import Count

if TYPE_CHECKING:
    import numpy as np

Level = Annotated[int, Meta(ge=0, le=255)]


class TwoSquares(ViewsRule, frozen=True, tag="two_squares"):
    """Cut an image that is larger than a tile into square tiles, and add it whole, padded to a square of another size.

    The tower takes no other sizes. Each view's last embedding is the model's separator, which only the last one keeps.
    """

    side: Count
    overview_side: Count
    """The edges of a tile and of the whole image, in merged patches."""
    fewest: Count
    most: Count
    """Tiles. With a `most` of 1, no image is cut."""
    fill: tuple[Level, Level, Level]

    newline_embeddings: ClassVar[int] = 1
    takes_any_grid: ClassVar[bool] = False

    def check(self, embeddings_per_item: int | None) -> None:
        super().check(embeddings_per_item)
        if self.fewest > self.most:
            raise ValueError("geometry.fewest must not be more than geometry.most")

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        edge, tile_edge = self.overview_side * self.tile[0], self.side * self.tile[0]
        scale = edge / max(width, height)
        if not all(size := (round(width * scale), round(height * scale))):
            raise too_thin(width, height, "which would shrink its short edge to nothing")
        cut = Cut(self.overview_side, self.overview_side)
        whole = Restart(), stretch(size, self.filter), centred(size, (edge, edge), self.fill), cut
        if self.most == 1 or max(width, height) <= tile_edge:
            return self.with_views(whole)
        grid = closest_grid(width, height, tile_edge**2, self.fewest, self.most)
        return self.with_views(self.stretching((self.side, self.side), grid) + whole, grid)

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in range(self.most - 1, 0, -1):
            yield replace(self, fewest=min(self.fewest, most), most=most)

    def most_patches(self) -> int:
        return max(self.side, self.overview_side) ** 2

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        return super().graph_inputs() | {"square": ("side", "side")}

    def tables(self, rows: int, columns: int) -> "dict[str, np.ndarray]":
        """`square` has each merged patch's index, by its row and column. Its shape tells the graph the view's size."""
        import numpy as np

        indices = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
        return super().tables(rows, columns) | {"square": indices}

    def table_axes(self, tokens: int) -> dict[str, tuple[int, int]]:
        return {"side": (min(self.side, math.isqrt(tokens)), math.isqrt(tokens))}
