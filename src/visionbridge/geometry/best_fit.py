"""The rule of LLaVA-NeXT and LLaVA-OneVision, which they call AnyRes."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from visionbridge.geometry.fixed_size import FixedSize
from visionbridge.geometry.plans import (
    Cut,
    PreprocessingPlan,
    Restart,
    Unpadding,
    centred,
    stretch,
)
from visionbridge.geometry.rule import Rule, TiledRule
from visionbridge.records import Positive, Size


class BestFit(TiledRule, frozen=True, tag="best_fit"):
    """Fit the image into the canvas that keeps most of it, cut that into tiles, and add the whole image.

    Each tile's last embedding is the model's newline. The padding's embeddings are dropped, and a newline ends each
    row of the rest.
    """

    canvases: Annotated[tuple[Size, ...], Meta(min_length=1)]
    most_tiles: Positive | None = None
    """If the grid has more embeddings than this many tiles give, they are resampled to that number."""
    several: FixedSize | None = None
    """The rule for an image that shares its prompt with others."""
    truncates: bool = False
    """The image's length in embeddings is truncated without first being rounded to 7 decimals, as in LLaVA's code."""

    newline_embeddings: ClassVar[int] = 1

    def check(self, embeddings_per_item: int | None) -> None:
        places = self._require_fixed_output(embeddings_per_item) - self.newline_embeddings
        if not places or math.isqrt(places) ** 2 != places:
            raise ValueError("the output must have a square of embeddings and a newline for each tile")
        if any(width % self.tile[0] or height % self.tile[1] for width, height in self.canvases):
            raise ValueError("geometry.canvases must be whole tiles")
        if self.several is not None:
            self.several.check(embeddings_per_item)
            if (self.several.tile, self.several.filter) != (self.tile, self.filter):
                raise ValueError("geometry.several must have the same tile and filter as the geometry")

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        def merit(canvas: Size) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

        canvas = max(self.canvases, key=merit)
        across, down = canvas[0] / width, canvas[1] / height
        if across < down:
            size = canvas[0], min(math.ceil(height * across), canvas[1])
        else:
            size = min(math.ceil(width * down), canvas[0]), canvas[1]
        grid = canvas[1] // self.tile[1], canvas[0] // self.tile[0]
        steps = stretch(size, self.filter), centred(size, canvas, (0, 0, 0)), Cut(*grid)
        whole = Restart(), stretch(self.tile, self.filter), Cut()
        return PreprocessingPlan(
            self.tile, (*steps, *whole), grid, unpadding=Unpadding((width, height), self.most_tiles, self.truncates)
        )

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        for most in sorted(set(map(math.prod, self.canvases)), reverse=True)[1:]:
            yield replace(self, canvases=tuple(canvas for canvas in self.canvases if math.prod(canvas) <= most))
        yield self.several or FixedSize(self.tile, self.filter, self.tile)

    def among_others(self) -> Rule:
        return self.several or self

    def usual_tiles(self) -> int:
        return 2 * 2 + 1
