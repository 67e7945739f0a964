"""The one interface that every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.manifest import Precision
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import Array
from visionbridge.runtime.geometry.plans import Plan
from visionbridge.runtime.jobs import Job


class Lane(Protocol):
    """One call's use of a backend. Its arrays live where the backend computes."""

    def tiles(self, jobs: Iterable[Job]) -> Iterator[tuple[list[tuple[Job, Plan]], Array]]:
        """A few images at a time, in order: their plans, and their tiles, which last until the next are asked for."""

    def join(self, items: Sequence[Array]) -> Array:
        """Several batches of tiles as one, which lasts until the next is made."""

    def run(self, batch: Batch, merge_equal: bool = False) -> Array:
        """Start the tower on a batch of any size. The rows may be read after `finish`."""

    def finish(self) -> None:
        """Wait for the rows, and raise if any is not finite."""

    def copy(self, rows: Array, on_device: bool = False) -> Array:
        """A copy of finished rows: in numpy, or with `on_device` where they are, complete once the lane is left."""


class Backend(ABC):
    name: str
    precision: Precision
    description: str
    """The library and the processor, for people."""
    gpu: Gpu | None
    gpu_jpeg = False
    """JPEG files are decoded on the GPU."""
    simulated = False
    """The CPU is imitating this precision."""

    @abstractmethod
    def max_batch(self, item: tuple[int, ...]) -> int:
        """How many inputs of this shape go into one pass. 0 if the backend cannot take the shape."""

    @abstractmethod
    def lane(self) -> AbstractContextManager[Lane]:
        """Any thread may ask for one. It may have to wait."""

    @abstractmethod
    def close(self) -> None:
        """Free the tower, once the calls that are running have ended. Any later call raises `ClosedError`."""

    def run(self, batch: Batch, on_device: bool = False) -> Array:
        """The bare tower: `[batch, tokens, hidden]` out."""
        with self.lane() as lane:
            rows = lane.run(batch)
            lane.finish()
            return rows if on_device or isinstance(rows, np.ndarray) else lane.copy(rows)


class ClosedError(VisionBridgeError):
    def __init__(self, message: str = "This encoder has been closed. Load another.") -> None:
        super().__init__(message)


class NotFiniteError(VisionBridgeError):
    def __init__(self, precision: Precision) -> None:
        fix = "Check the input and the weights" if precision == "fp32" else "Use precision bf16 or fp32 for it"
        super().__init__(f"The {precision} tower gave NaN or infinity for this input. {fix}.")
