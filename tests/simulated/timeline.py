"""What has been queued, what the host has waited for, and which accesses to memory that leaves unordered.

Each piece of work has a place in its stream's queue. It is ordered before later work on that queue, before work on a
queue that has waited for it, and before all that is queued once the host has waited for it. Two accesses to the same
bytes, of which one writes, are a hazard unless they are ordered. So a missing wait shows on every run, not by chance.
"""

import bisect
import mmap
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

_POISONED_BYTES = 2**20


@dataclass(eq=False)
class Queue:
    length: int = 0
    done: int = 0
    """How much of it the host knows to be finished."""
    after: dict = field(default_factory=dict)
    """How much of each other queue is ordered before what comes next."""
    on_done: list = field(default_factory=list)
    captured: list | None = None

    def mark(self):
        return {**self.after, self: self.length}

    def follow(self, mark):
        self.after = self.after | {queue: max(place, self.after.get(queue, 0)) for queue, place in mark.items()}


@dataclass(frozen=True)
class Access:
    start: int
    end: int
    writes: bool
    queue: Queue
    place: int
    site: str

    @property
    def is_pending(self):
        return self.place > self.queue.done


class Block:
    """An allocation. Its addresses are never given out again, so a use after it is freed is always seen."""

    def __init__(self, size):
        self._mapping = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        self.bytes = np.frombuffer(self._mapping, np.uint8)[:size]
        self.bytes[:_POISONED_BYTES] = 255  # NaN, and -1 as an index
        self.start, self.size, self.is_freed, self.accesses = self.bytes.ctypes.data, size, False, []

    def free(self):
        self.is_freed, self.accesses = True, []
        self._mapping.madvise(mmap.MADV_DONTNEED)


class Timeline:
    def __init__(self):
        self.is_present = False
        self.capacity = 80 * 2**30
        self.lock = threading.RLock()
        self.hazards = []
        self.counts = Counter()
        """`bytes` in use, `allocations`, `waits` of the host, `downloads`, and `graph launches`."""
        self.capturing = set()
        self._busy = set()
        self._blocks = []

    def report(self, hazard):
        self.hazards.append(hazard)

    def take_hazards(self):
        found, self.hazards = list(dict.fromkeys(self.hazards)), []
        return found

    def allocate(self, size):
        block = Block(size)
        with self.lock:
            bisect.insort(self._blocks, block, key=lambda one: one.start)
        return block

    def find(self, address):
        with self.lock:
            index = bisect.bisect_right(self._blocks, address, key=lambda one: one.start) - 1
            block = self._blocks[index] if index >= 0 else None
        return block if block and address < block.start + block.size else None

    def view(self, address, shape, dtype):
        block, size = self.find(address), int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not size:
            return np.empty(shape, dtype)
        if block is None or address + size > block.start + block.size:
            self.report(f"{site()} reaches outside its allocation")
            raise MemoryError("an illegal memory access was encountered")
        return block.bytes[address - block.start :][:size].view(dtype).reshape(shape)

    def touch(self, queue, reads=(), writes=()):
        """Queue one piece of work on these numpy views of the device's memory."""
        where = site()
        with self.lock:
            if queue.captured is not None:
                self.report(f"{where} is captured in a graph, which only the tower should be")
            queue.length += 1
            self._busy.add(queue)
            for views, is_write in (reads, False), (writes, True):
                for view in views:
                    if view.size:
                        self._check(Access(*np.lib.array_utils.byte_bounds(view), is_write, queue, queue.length, where))

    def wait(self, mark):
        """The host waits."""
        with self.lock:
            self.counts["waits"] += any(place > queue.done for queue, place in mark.items())
            for queue, place in mark.items():
                queue.done = max(queue.done, place)
                while queue.on_done and queue.on_done[0][0] <= queue.done:
                    queue.on_done.pop(0)[1]()

    def synchronize(self, is_explicit=True):
        with self.lock:
            if self.capturing and is_explicit:
                self.report(f"{site()} synchronizes the device while a stream is being captured")
            busy, self._busy = self._busy, set()
            self.wait({queue: queue.length for queue in busy})

    def _check(self, new):
        block = self.find(new.start)
        if block is None or block.is_freed:
            self.report(f"{new.site} uses memory that is {'freed' if block else 'not on the device'}")
            return
        block.accesses = [old for old in block.accesses if old.is_pending]
        for old in block.accesses:
            conflicts = old.start < new.end and new.start < old.end and (old.writes or new.writes)
            if conflicts and old.queue is not new.queue and old.place > new.queue.after.get(old.queue, 0):
                self.report(f"{new.site} is not ordered after {old.site}")
        block.accesses.append(new)


def site():
    """The line outside the simulation that is running."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_FOLDER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


_FOLDER = str(Path(__file__).parent)
DEVICE = Timeline()
