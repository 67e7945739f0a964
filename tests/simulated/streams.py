"""CuPy's devices, streams, events and graphs."""

import itertools
import threading
import weakref

from simulated.timeline import DEVICE, Queue, site

_by_pointer = weakref.WeakValueDictionary()
_pointers = itertools.count()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__({2: "cudaErrorMemoryAllocation: out of memory"}.get(status, f"CUDA error {status}"))
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class Device:
    def __init__(self, device=0):
        self.id = device

    def __enter__(self):
        if not DEVICE.is_present or self.id:
            raise CUDARuntimeError(101 if self.id else 35)
        return self

    def __exit__(self, *_):
        pass


class Event:
    def __init__(self, disable_timing=False):
        self.mark = {}

    def record(self, stream=None):
        self.mark = (stream or current()).queue.mark()

    def synchronize(self):
        DEVICE.wait(self.mark)


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        DEVICE.counts["graph launches"] += 1
        for work in self._work:
            work((stream or current()).queue)


class Current(threading.local):
    """A library's current stream, in each thread."""

    def __init__(self):
        self.stack = []

    def __call__(self):
        return self.stack[-1] if self.stack else Stream.null


current = Current()


class Stream:
    def __init__(self, null=False, non_blocking=False, priority=None):
        assert null or non_blocking, "the implicit waits of a blocking stream are not simulated"
        self.ptr, self.queue = next(_pointers), Queue()
        _by_pointer[self.ptr] = self

    def __enter__(self):
        current.stack.append(self)
        return self

    def __exit__(self, *_):
        current.stack.pop()

    def synchronize(self):
        if self.queue.captured is not None:
            DEVICE.report(f"{site()} waits for a stream that is being captured")
        DEVICE.wait(self.queue.mark())

    def record(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.queue.follow(event.mark)

    def begin_capture(self):
        self.queue.captured = []
        DEVICE.capturing.add(self.queue)

    def end_capture(self):
        DEVICE.capturing.remove(self.queue)
        work, self.queue.captured = self.queue.captured, None
        return Graph(work)


Stream.null = Stream(null=True)


def stream_at(pointer):
    """Raises if the stream has been destroyed."""
    return _by_pointer[pointer]


def enqueue(queue, work):
    """Do work that can be captured, or capture it. It is given the queue that it runs on."""
    if queue.captured is None:
        work(queue)
    else:
        queue.captured.append(work)
