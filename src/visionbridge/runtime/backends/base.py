"""The one interface that every backend offers."""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol
from weakref import WeakSet

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.manifest import Precision
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import UnavailableError, VisionBridgeError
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
    is_inherited = False
    """It was loaded by a process that this one was forked from."""

    def __init__(self) -> None:
        _LOADED.add(self)

    def after_fork(self) -> None:
        """In the child. The parent's threads and CUDA context are not here, so freeing what uses them would hang."""
        self.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))

    def refuse_after_fork(self) -> None:
        if self.is_inherited:
            raise UnavailableError(
                "This encoder was loaded before the process forked, and CUDA does not survive that. Load it in each "
                "worker instead, or start the workers with spawn."
            )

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


_LOADED: WeakSet[Backend] = WeakSet()


def _after_fork() -> None:
    for backend in _LOADED:
        backend.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ClosedError(VisionBridgeError):
    def __init__(self, message: str = "This encoder has been closed. Load another.") -> None:
        super().__init__(message)


class NotFiniteError(VisionBridgeError):
    def __init__(self, precision: Precision) -> None:
        fix = "Check the input and the weights" if precision == "fp32" else "Use precision bf16 or fp32 for it"
        super().__init__(f"The {precision} tower gave NaN or infinity for this input. {fix}.")
