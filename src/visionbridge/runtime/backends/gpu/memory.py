"""GPU memory that is reused, so that the steady state allocates none."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import cupy
import numpy as np

from visionbridge.bundle.batches import Batch, Shape, Shapes
from visionbridge.bundle.manifest import Manifest, Profile
from visionbridge.engines.profiles import largest_shapes
from visionbridge.runtime.backends.gpu import DeviceArray
from visionbridge.runtime.postprocess.ordering import newline_embeddings

CAPTURE_LOCK = threading.RLock()
"""A device must not be synchronized while one of its streams is being captured in a graph."""
_QUARANTINE_BYTES = 128 * 2**20
_LARGEST_KEPT = 256 * 2**20  # enough for an 85-megapixel image


def allocate(size: int) -> Any:
    """Memory outside any pool. Freeing it waits for the device, so it may be dropped while it is still in use."""
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(size, 1)), 0)


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Scratch:
    """Named buffers that grow by powers of two."""

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: Any = np.uint8) -> DeviceArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].mem.size < size:
            self._buffers[name] = allocate(_rounded(size))
        return cupy.ndarray(shape, dtype, self._buffers[name])

    def trim(self) -> None:
        """Free any that an unusually large image made."""
        self._buffers = {name: memory for name, memory in self._buffers.items() if memory.mem.size <= _LARGEST_KEPT}


class TowerBuffers:
    """The tower's inputs and output, at their largest from the start, since a CUDA graph fixes their addresses."""

    def __init__(self, manifest: Manifest, profiles: Iterable[Profile]) -> None:
        self._manifest, self.input, self.output = manifest, manifest.inputs[0].name, manifest.output.name
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in (*manifest.inputs, manifest.output)}
        largest = [self._named(largest_shapes(profile)) for profile in profiles]
        self.memory = {
            name: allocate(max(math.prod(shapes[name]) for shapes in largest) * dtype.itemsize)
            for name, dtype in self._dtypes.items()
        }

    def views(self, shapes: Shapes) -> tuple[Batch, DeviceArray]:
        named = self._named(shapes).items()
        views = {name: cupy.ndarray(shape, self._dtypes[name], self.memory[name]) for name, shape in named}
        embeddings = views.pop(self.output)
        return Batch(views.pop(self.input), views), embeddings

    def _named(self, shapes: Shapes) -> dict[str, Shape]:
        manifest, items = self._manifest, shapes.items
        # The pixels of a pair of frames, or of patches that the tower merges, are longer than the output.
        tables = dict(shapes.tables)
        tokens = tables.get("groups", tables.get("cells", items[1:]))[0]
        count = (manifest.embeddings_per_item or tokens + newline_embeddings(manifest)) * (1 + manifest.deepstack)
        embeddings = items[0], count, manifest.hidden_size
        return {self.input: items, **dict(shapes.tables), self.output: embeddings}


class _Lease:
    """Lives as long as any view of an array, DLPack's included."""


class EmbeddingsPool:
    """Memory for embeddings that are handed to the caller.

    DLPack does not say when a consumer's kernels have finished: torch drops a tensor as soon as they are queued, on
    a stream that we do not know. So memory that comes back waits, and is reused only after the device has been idle.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._pool = cupy.cuda.MemoryPool()
        self._returned: deque[Any] = deque()
        self._issued = 0

    def empty(self, shape: tuple[int, ...]) -> DeviceArray:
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
        weakref.finalize(lease, _give_back, weakref.ref(self._returned), block).atexit = False
        memory = cupy.cuda.UnownedMemory(block.ptr, size, lease, self._device)
        return cupy.ndarray(shape, np.float32, cupy.cuda.MemoryPointer(memory, 0))

    def release(self) -> None:
        """Free all that callers do not hold. What they do is freed as they drop it, which waits for the device."""
        self._pool, self._returned = cupy.cuda.MemoryPool(), deque()


def _give_back(returned: "weakref.ref[deque[Any]]", block: Any) -> None:
    if (queue := returned()) is not None:
        queue.append(block)
