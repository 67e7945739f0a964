"""What every geometry rule must say about itself. A rule that leaves out an abstract method cannot be created."""

from abc import ABCMeta, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from msgspec import StructMeta

from visionbridge.errors import VisionBridgeError
from visionbridge.geometry.plans import Cut, Filter, PreprocessingPlan, stretch
from visionbridge.records import Record, Size

if TYPE_CHECKING:
    import numpy as np

SymbolicShape = tuple[int | str, ...]
"""A string is a dynamic axis."""
_USUAL_IMAGES = 8


class _AbstractStruct(StructMeta, ABCMeta):
    pass


class Rule(Record, frozen=True, tag_field="rule", metaclass=_AbstractStruct):
    """Its fields are its settings in the manifest, and its `tag` is its name there."""

    tile: Size
    """The size of a tile or, under a native rule, of a merged patch."""
    filter: Filter

    is_native: ClassVar[bool]
    """The tower takes a whole picture at its own resolution, and not tiles of one size."""
    newline_embeddings: ClassVar[int] = 0
    """How many of each tile's embeddings, at its end, are the model's newline and not a part of the image."""
    has_views: ClassVar[bool] = False
    """An image becomes several pictures, which differ in their numbers of embeddings."""
    takes_any_grid: ClassVar[bool] = True
    """False for a native tower that takes only the sizes that the rule makes, so that a picture cannot be cropped."""

    @abstractmethod
    def plan(self, width: int, height: int) -> PreprocessingPlan:
        """The steps for an upright image of this size. They must round exactly as the model's processor does."""

    @abstractmethod
    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator["Rule"]:
        """The lower resolutions or coarser tilings that the model was trained to see, largest first.

        The first that gives at most `max_tokens` is used. Those that cannot may be left out.
        """

    @abstractmethod
    def graph_inputs(self) -> dict[str, SymbolicShape]:
        """The graph's inputs in order: `pixels`, which is uint8, and then any int32 tables."""

    def check(self, embeddings_per_item: int | None) -> None:
        """Raise ValueError if the settings cannot work, or if the graph's output does not suit the rule.

        It is called as a bundle opens. `embeddings_per_item` is None if there is one for each merged patch.
        """

    def _require_square_tile(self) -> None:
        if self.tile[0] != self.tile[1]:
            raise ValueError("geometry.tile must be square under this rule")

    def _require_fixed_output(self, embeddings_per_item: int | None) -> int:
        if embeddings_per_item is None:
            raise ValueError("the output must have a fixed number of embeddings under this rule")
        return embeddings_per_item

    def tables(self, rows: int, columns: int) -> "dict[str, np.ndarray]":
        """The values of the graph's tables for a picture with this grid of merged patches."""
        return {}

    def plan_frame(self, width: int, height: int, frames: int) -> PreprocessingPlan:
        """The steps for each frame of a clip that has this many."""
        return self.plan(width, height)

    @property
    def gives_one_item(self) -> bool:
        """Whether an image of any size makes one tile or one picture, as a video's frame must."""
        return self.is_native

    @property
    def is_lined(self) -> bool:
        """Whether a picture's `newline_embeddings` are an opening, a newline and a closing. The LLM then reads the
        opening, each row of merged patches with the newline after it, and the closing."""
        return False

    @property
    def frames_in_item(self) -> int:
        """How many consecutive frames of a video the tower takes as one picture."""
        return 1

    def among_others(self) -> "Rule":
        """The rule for an image that shares its prompt with other images."""
        return self

    def patch_grid(self, rows: int, columns: int) -> tuple[int, int] | None:
        """A grid of merged patches as a grid of patches, which M-RoPE needs. None if the rule does not know it."""
        return None

    @property
    def ignores_padding(self) -> bool:
        """Whether a processor's `do_pad=true` would have no effect under this rule, and so should be refused."""
        return False

    def usual_tiles(self) -> int:
        """The batch size that a tiled tower's engine is tuned for: the tiles of one 4:3 photo, or a few images."""
        return _USUAL_IMAGES

    @abstractmethod
    def most_patches(self) -> int | None:
        """The most merged patches in one picture, which bounds an engine's profiles. None for tiles."""

    def table_axes(self, tokens: int) -> dict[str, tuple[int, int]]:
        """The usual and the largest length of each other dynamic axis, for pictures of up to `tokens` patches."""
        return {}


class TiledRule(Rule, frozen=True):
    """For a tower that takes tiles of one size. Each tile is one item of a batch."""

    is_native: ClassVar[bool] = False

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_fixed_output(embeddings_per_item)

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        return {"pixels": ("batch", self.tile[1], self.tile[0], 3)}

    def most_patches(self) -> None:
        return None


class NativeRule(Rule, frozen=True):
    """For a tower that takes a whole picture as a sequence of merged patches, and gives an embedding for each."""

    is_native: ClassVar[bool] = True

    def graph_inputs(self) -> dict[str, SymbolicShape]:
        return {"pixels": ("batch", "tokens", self.tile[1], self.tile[0], 3), "cells": ("tokens", 2)}

    def tables(self, rows: int, columns: int) -> "dict[str, np.ndarray]":
        """`cells` has each merged patch's row and column."""
        import numpy as np  # not above, since `inspect` reads rules and has no other use for it

        return {"cells": np.stack(np.divmod(np.arange(rows * columns, dtype=np.int32), columns), axis=1)}

    def stretched_to(self, columns: int, rows: int) -> PreprocessingPlan:
        """The plan that stretches the whole image to this grid of merged patches."""
        resize = stretch((columns * self.tile[0], rows * self.tile[1]), self.filter)
        return PreprocessingPlan(self.tile, (resize, Cut(rows, columns)), (rows, columns), native=True)


def too_thin(width: int, height: int, cause: str) -> VisionBridgeError:
    return VisionBridgeError(f"A {width} x {height} image is too thin for this model, {cause}. Pad or crop it.")
