"""CuPy's allocations, pools and pinned memory."""

import threading
import weakref
import zlib
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

from simulated.streams import CUDARuntimeError, current
from simulated.timeline import DEVICE, site

_allocator = threading.local()


class OutOfMemoryError(MemoryError):
    pass


def information():
    return DEVICE.capacity - DEVICE.counts["bytes"], DEVICE.capacity


class Memory:
    def __init__(self, size):
        with DEVICE.lock:
            if DEVICE.counts["bytes"] + size > DEVICE.capacity:
                raise CUDARuntimeError(2)
            DEVICE.counts.update(bytes=size, allocations=1)
        block = DEVICE.allocate(size)
        self.ptr, self.size = block.start, size
        weakref.finalize(self, _free, block).atexit = False


def _free(block):
    with DEVICE.lock:
        DEVICE.synchronize(is_explicit=False)  # as cudaFree does
        DEVICE.counts["bytes"] -= block.size
        block.free()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def copy_from_device_async(self, src, size, stream=None):
        self._copy(src.ptr, size, stream)

    def copy_from_host_async(self, mem, size, stream=None):
        """From pinned memory, which the host must leave alone until it has waited for the copy."""
        source, queue = self._copy(mem, size, stream)
        checksum, where = zlib.crc32(source), site()

        def check():
            if not DEVICE.find(mem).is_freed and zlib.crc32(source) != checksum:
                DEVICE.report(f"the host changed pinned memory that {where} was still copying")

        queue.on_done.append((queue.length, check))

    def _copy(self, address, size, stream):
        source, target = (DEVICE.view(at, size, np.uint8) for at in (address, self.ptr))
        queue = (stream or current()).queue
        DEVICE.touch(queue, [source], [target])
        target[...] = source
        return source, queue


class MemoryPool:
    """As in CuPy, a block that is dropped can at once be given out again, on the stream that it was made for."""

    def __init__(self):
        self._free = defaultdict(list)

    def malloc(self, size):
        key = current().ptr, size + -size % 512
        try:
            memory = self._free[key].pop()
        except IndexError:
            try:
                memory = Memory(key[1])
            except CUDARuntimeError as error:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes") from error
        lent = UnownedMemory(memory.ptr, memory.size, None)
        weakref.finalize(lent, _take_back, weakref.ref(self), key, memory).atexit = False
        return MemoryPointer(lent, 0)

    def take_back(self, key, memory):
        self._free[key].append(memory)


def _take_back(pool, key, memory):
    if alive := pool():
        alive.take_back(key, memory)


_default_pool = MemoryPool()


def allocate(size):
    return getattr(_allocator, "chosen", _default_pool.malloc)(max(size, 1))


@contextmanager
def using_allocator(allocator):
    before, _allocator.chosen = getattr(_allocator, "chosen", _default_pool.malloc), allocator
    try:
        yield
    finally:
        _allocator.chosen = before


class _Pinned:
    """Lives as long as any view of its array."""

    def __init__(self, view):
        self.__array_interface__ = view.__array_interface__


def empty_pinned(shape, dtype):
    block = DEVICE.allocate(max(int(np.prod(shape)) * np.dtype(dtype).itemsize, 1))
    owner = _Pinned(DEVICE.view(block.start, shape, dtype))
    weakref.finalize(owner, _unpin, block).atexit = False
    return np.asarray(owner)


def zeros_pinned(shape, dtype):
    array = empty_pinned(shape, dtype)
    array[...] = 0
    return array


def _unpin(block):
    """CuPy's pool gives pinned memory out again without waiting."""
    with DEVICE.lock:
        for access in block.accesses:
            if access.is_pending:
                DEVICE.report(f"pinned memory was dropped while {access.site} may still use it")
        block.free()
