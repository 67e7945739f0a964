"""What the steps of `encode` ask of a backend. One session serves one call."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from visionbridge.bundle.batches import Batch
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.batching import Repeats
from visionbridge.runtime.features import Array
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.requests import ImageRequest


class PlannedImage(NamedTuple):
    request: ImageRequest
    plan: PreprocessingPlan
    pixels: Any
    """What the session's `preprocess` gave. Only that session reads it."""


class Window(NamedTuple):
    """Consecutive images whose tiles are ready for the tower."""

    images: Sequence[PlannedImage]
    tiles: Array
    """`[tiles, height, width, 3]`, for all of the images. It is valid until the next window is asked for."""
    may_repeat: bool = True
    """False if looking for equal tiles is not worth its cost."""


class Session(Protocol):
    """Its arrays live where its backend computes. `memory`, `decode` and `preprocess` may be called on any thread."""

    @property
    def threads(self) -> int:
        """How many images may be decoded at once."""

    def memory(self, request: ImageRequest) -> int:
        """About the most bytes that `decode` and `preprocess` take for this image."""

    def decode(self, source: ImageSource) -> Any:
        """The image in a form of the session's own, whose `size` is its upright width and height."""

    def preprocess(self, image: Any, plan: PreprocessingPlan) -> Any:
        """Do as much of the plan as is done on the host."""

    def share_of_group(self, image: PlannedImage) -> float:
        """How much of one call of `make_tiles` this image fills, where 1 is all of it."""

    def make_tiles(self, group: Sequence[PlannedImage]) -> Iterable[Window]:
        """Do the rest of each plan, in order."""

    def join(self, items: Sequence[Array]) -> Array:
        """Concatenate items for the tower. The result is valid until the next call."""

    def run(self, batch: Batch, repeats: Repeats | None = None) -> Array:
        """Start the tower on a batch of any size, and on only one of any items that `repeats` says are equal.

        The result, `[batch, tokens, hidden]`, may be read after `finish`.
        """

    def finish(self) -> None:
        """Wait for the tower. Raises `NotFiniteError` if it gave NaN or infinity."""

    def copy(self, array: Array, on_device: bool = False) -> Array:
        """A copy in numpy or, with `on_device`, where the array is. That is complete once the session has ended."""
