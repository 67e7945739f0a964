"""GPU memory that is reused, so that the steady state allocates none."""

import math
import threading
import weakref
from collections import deque
from typing import Any

import cupy
import numpy as np

from visionbridge.runtime.features import Array

CAPTURE_LOCK = threading.RLock()
"""A device must not be synchronized while one of its streams is being captured in a graph."""
_QUARANTINE_BYTES = 128 * 2**20


def allocate(size: int) -> Any:
    """Memory outside any pool. Freeing it waits for the device, so it may be dropped while it is still in use."""
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(size, 1)), 0)


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Scratch:
    """Named buffers that only grow, by powers of two."""

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: Any = np.uint8) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].mem.size < size:
            self._buffers[name] = allocate(_rounded(size))
        return cupy.ndarray(shape, dtype, self._buffers[name])


class _Lease:
    """Lives as long as any view of an array, DLPack's included."""


class RowsPool:
    """Memory for rows that are handed to the caller.

    DLPack does not say when a consumer's kernels have finished: torch drops a tensor as soon as they are queued, on
    a stream that we do not know. So memory that comes back waits, and is reused only after the device has been idle.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._pool = cupy.cuda.MemoryPool()
        self._returned: deque[Any] = deque()
        self._issued = 0

    def empty(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * 4
        # A few sizes to each doubling, so that blocks are reused and the cache still holds about what it counts.
        reserved = size + -size % max(_rounded(size) // 16, 1)
        with CAPTURE_LOCK, cupy.cuda.Stream.null:  # one stream for all, since the pool keeps each stream's apart
            if self._issued >= _QUARANTINE_BYTES and (count := len(self._returned)):
                cupy.cuda.runtime.deviceSynchronize()
                for _ in range(count):
                    self._returned.popleft()
                self._issued = 0
            block = self._pool.malloc(reserved)
            self._issued += reserved
        lease = _Lease()
        weakref.finalize(lease, self._returned.append, block).atexit = False
        memory = cupy.cuda.UnownedMemory(block.ptr, size, lease, self._device)
        return cupy.ndarray(shape, np.float32, cupy.cuda.MemoryPointer(memory, 0))
