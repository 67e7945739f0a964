"""The rule of CLIP, SigLIP and other towers that see an image as one tile."""

import math
from collections.abc import Iterator

from visionbridge.geometry.plans import (
    Cut,
    Pad,
    PreprocessingPlan,
    Resize,
    Span,
    Step,
    centred,
    stretch,
)
from visionbridge.geometry.rule import Rule, TiledRule, too_thin
from visionbridge.records import LARGEST_LENGTH, Positive, Size


class FixedSize(TiledRule, frozen=True, tag="fixed"):
    """One tile to an image: pad to a square, resize, then cut out the centre."""

    resize: int | Size  # not Positive: msgspec crashes on a union of a constrained number and a fixed tuple
    """The shorter edge's new length, or the exact size."""
    square_fill: tuple[int, int, int] | None = None
    even_crop: bool = False
    """A margin that is not whole is rounded to even, as torchvision does, rather than down."""
    tall_first: bool = False
    """The height is resampled first if it shrinks, and by over twice as many pixels as the width, as in Pillow 13."""
    corner_fill: tuple[int, int, int] | None = None
    """If set, the image is instead scaled to fit the tile, and padded with this on its right and below it."""
    least_edge: Positive | None = None
    """If set, the image is scaled to fit the tile before it is padded to a square, and keeps at least this edge."""

    def check(self, embeddings_per_item: int | None) -> None:
        super().check(embeddings_per_item)
        if isinstance(self.resize, int) and not 0 < self.resize <= LARGEST_LENGTH:
            raise ValueError(f"geometry.resize must be a whole number from 1 to {LARGEST_LENGTH}")
        if not all(0 <= level <= 255 for level in self.square_fill or ()):
            raise ValueError("geometry.square_fill must be levels from 0 to 255")
        if not all(0 <= level <= 255 for level in self.corner_fill or ()):
            raise ValueError("geometry.corner_fill must be levels from 0 to 255")
        if self.corner_fill and (self.resize != self.tile or self.square_fill or self.tall_first):
            raise ValueError("geometry.corner_fill needs a resize to the tile, and no square_fill or tall_first")
        if self.least_edge and not (
            self.square_fill and self.resize == self.tile and self.least_edge <= self.tile[0] == self.tile[1]
        ):
            raise ValueError("geometry.least_edge needs a square_fill, and a resize to a square tile that holds it")

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        if self.corner_fill is not None:
            return self._in_corner(width, height, self.corner_fill)
        if self.least_edge and self.square_fill:
            scale = self.tile[0] / max(width, height)
            size = max(round(width * scale), self.least_edge), max(round(height * scale), self.least_edge)
            padding = centred(size, self.tile, self.square_fill)
            return PreprocessingPlan(self.tile, (stretch(size, self.filter), padding, Cut()))
        steps: list[Step] = []
        if self.square_fill is not None and width != height:
            side = max(width, height)
            steps.append(centred((width, height), (side, side), self.square_fill))
            width = height = side
        if isinstance(self.resize, int):
            longer = int(self.resize * max(width, height) / min(width, height))
            size = (self.resize, longer) if width <= height else (longer, self.resize)
        else:
            size = self.resize
        whole = round if self.even_crop else math.floor
        x, y = (Span(n, whole(max(n - tile, 0) / 2), min(n, tile)) for n, tile in zip(size, self.tile, strict=True))
        if self.tall_first and height - size[1] > 2 * max(width - size[0], 0):
            steps += [Resize(Span(width, 0, width), y, self.filter), Resize(x, Span(y.kept, 0, y.kept), self.filter)]
        else:
            steps.append(Resize(x, y, self.filter))
        if (x.kept, y.kept) != self.tile:
            steps.append(centred((x.kept, y.kept), self.tile, (0, 0, 0)))
        return PreprocessingPlan(self.tile, (*steps, Cut()))

    def _in_corner(self, width: int, height: int, fill: tuple[int, int, int]) -> PreprocessingPlan:
        scale = min(self.tile[0] / width, self.tile[1] / height)
        size = int(width * scale), int(height * scale)
        if 0 in size:
            raise too_thin(width, height, "which would shrink its short edge to nothing")
        return PreprocessingPlan(self.tile, (stretch(size, self.filter), Pad(self.tile, 0, 0, fill), Cut()))

    @property
    def gives_one_item(self) -> bool:
        return True

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        return iter(())

    @property
    def ignores_padding(self) -> bool:
        return self.square_fill is None and self.corner_fill is None
