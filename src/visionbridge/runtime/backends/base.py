"""The one interface that every backend offers."""

import ctypes
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Precision
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.runtime.features import Array
from visionbridge.runtime.session import Session


@dataclass(frozen=True)
class LoadSettings:
    """What `Encoder.load` was asked for, with `auto` and the defaults resolved."""

    bundle: Bundle
    precision: Precision
    device: int
    gpu_jpeg: bool
    threads: int


class Backend(ABC):
    """A loaded tower, which any number of threads may share. One that works in numpy subclasses `HostBackend`."""

    gpu_jpeg = False
    """JPEG files are decoded on the GPU."""
    simulated = False
    """The CPU is imitating this precision."""
    is_inherited = False
    """It was loaded by a process that this one was forked from."""

    def __init__(self, name: str, precision: Precision, description: str, threads: int, gpu: Gpu | None = None) -> None:
        """`description` names the library and the processor, for people."""
        self.name, self.precision, self.description, self.threads, self.gpu = name, precision, description, threads, gpu
        _LOADED.add(self)

    def after_fork(self) -> None:
        """Called in a forked child, which lacks the parent's threads and CUDA context.

        Freeing what uses them would hang, so it is leaked.
        """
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
        """How many inputs of this shape go into one batch. It is 0 if the backend cannot take the shape."""

    @abstractmethod
    def session(self) -> AbstractContextManager[Session]:
        """What one call works with. A caller may have to wait for another call to end."""

    @abstractmethod
    def close(self) -> None:
        """Free the tower, once the calls that are running have ended. Any later call raises `ClosedError`."""

    def run(self, batch: Batch, on_device: bool = False) -> Array:
        """Run the bare tower. The caller owns the result, `[batch, tokens, hidden]`: numpy, unless `on_device`."""
        with self.session() as session:
            embeddings = session.run(batch)
            session.finish()
            return embeddings if on_device or isinstance(embeddings, np.ndarray) else session.copy(embeddings)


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
