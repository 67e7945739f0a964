"""The rule that Qwen-VL calls smart resize, and that GLM-4V, PaddleOCR-VL and others share."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from visionbridge.geometry.pairs import PairingRule
from visionbridge.geometry.plans import (
    PreprocessingPlan,
)
from visionbridge.geometry.rule import Rule, SymbolicShape, too_thin
from visionbridge.records import Ceiling, Count, Positive, PositiveInt32

if TYPE_CHECKING:
    import numpy as np


class Area(PairingRule, frozen=True, tag="area"):
    """Round each edge to whole merged patches, within bounds on the number of pixels."""

    least: PositiveInt32
    most: Ceiling
    ratio_limit: Positive
    window: Count | None = None
    """The edge of an attention window, in merged patches."""
    merge: Count = 2
    """The edge of a merged patch, in patches."""
    frames: Literal[1, 2] = 1
    """With 2, the graph also takes a pair of frames: the first's merged patches, and then the second's."""
    whole_clip: bool = False
    """For a video, `least` and `most` bound all of its frames together, and not each."""
    cap: Ceiling | None = None
    """For a video, a further bound: with `whole_clip` on each frame's pixels, and without on all of its items'."""
    enlarge: Literal["truncated", "rounded"] | None = None
    """If set, an image with an edge shorter than a merged patch counts as enlarged to one, and rounded in this way."""
    lined: bool = False
    """The graph's output ends with three more embeddings, from which the runtime makes lines: see `Rule.is_lined`."""

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_square_tile()
        if self.lined and (embeddings_per_item is not None or self.frames > 1):
            raise ValueError("geometry.lined needs an embedding for each merged patch, and no pairs of frames")

    @property
    def is_lined(self) -> bool:
        return self.lined

    @property
    def newline_embeddings(self) -> int:  # type: ignore[override]
        return 3 * self.lined

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        return self._bounded(width, height, self.most, 1)

    def plan_frame(self, width: int, height: int, frames: int) -> PreprocessingPlan:
        floor = int(self.least * 1.05)
        if not self.whole_clip:
            most = self.most if self.cap is None else max(min(self.most, self.cap * self.frames // frames), floor)
            return self._bounded(width, height, most, 1)
        frames = max(frames, self.frames)
        most = self.most if self.cap is None else max(min(self.cap, self.most // frames), floor) * frames
        return self._bounded(width, height, most, frames + -frames % self.frames)

    def _enlarged(self, width: int, height: int) -> tuple[int, int]:
        side = self.tile[0]
        if self.enlarge == "rounded":
            if height < side:
                width, height = round(width * side / height), side
            if width < side:
                width, height = side, round(height * side / width)
        elif (self.enlarge or self.whole_clip) and min(width, height) < side:
            scale = side / min(width, height)
            width, height = int(width * scale), int(height * scale)
        return width, height

    def _bounded(self, width: int, height: int, most: int, pictures: int) -> PreprocessingPlan:
        """The bounds hold for this many pictures together."""
        given, (width, height) = (width, height), self._enlarged(width, height)
        if max(width, height) / min(width, height) > self.ratio_limit:
            raise too_thin(*given, f"which takes proportions of up to {self.ratio_limit} to 1")
        side = self.tile[0]
        columns, rows = round(width / side), round(height / side)
        if pictures * columns * rows * side**2 > most:
            excess = math.sqrt(pictures * height * width / most)
            columns, rows = (max(math.floor(edge / excess / side), 1) for edge in (width, height))
        elif pictures * columns * rows * side**2 < self.least:
            lack = math.sqrt(self.least / (pictures * height * width))
            columns, rows = (math.ceil(edge * lack / side) for edge in (width, height))
        return self.stretched_to(columns, rows)

    @property
    def frames_in_item(self) -> int:
        return self.frames

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        pixels = self.tile[0] ** 2
        for patches in range(min(max_tokens, self.most // pixels), 0, -1):
            most = patches * pixels
            yield replace(self, least=min(self.least, most), most=most, whole_clip=False, cap=None)

    def most_patches(self) -> int:
        # A thin image's short edge is rounded up to one patch, and a small image's edges are both rounded up.
        most, least = self.most / math.prod(self.tile), self.least / math.prod(self.tile)
        enlarged = least + math.sqrt(least * self.ratio_limit) + math.sqrt(least) + 1
        return int(max(most, math.sqrt(most * self.ratio_limit), enlarged))

    def patch_grid(self, rows: int, columns: int) -> tuple[int, int]:
        return rows * self.merge, columns * self.merge

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        inputs = super().graph_inputs()
        return inputs | {"members": ("windows", self.window**2), "slots": ("tokens",)} if self.window else inputs

    def tables(self, rows: int, columns: int) -> "dict[str, np.ndarray]":
        """With window attention, `members` lists each window's merged patches, with -1 beyond the picture's edge, and
        `slots` has each merged patch's index in the flattened `members`."""
        import numpy as np

        tables = super().tables(rows, columns)
        if side := self.window:
            (row, column), down, across = tables["cells"].T, -(-rows // side), -(-columns // side)
            slots = (row // side * across + column // side) * side**2 + row % side * side + column % side
            members = np.full((down * across, side**2), -1, np.int32)
            members.flat[slots] = np.arange(rows * columns)
            tables |= {"members": members, "slots": slots}
        return tables

    def table_axes(self, tokens: int) -> dict[str, tuple[int, int]]:
        axes = super().table_axes(tokens)
        if not (side := self.window):
            return axes
        # Rounding an edge down to whole patches can double an image's proportions.
        heights = range(1, math.isqrt(tokens) + 1)
        grids = ((rows, min(tokens // rows, 2 * self.ratio_limit * rows)) for rows in heights)
        most = max(-(-rows // side) * -(-columns // side) for rows, columns in grids)
        return axes | {"windows": (-(-tokens // (2 * side**2)), most)}
