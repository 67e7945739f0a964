"""One call's way through the GPU. One stream prepares the next tiles while another runs the tower on the last."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any, Protocol

import cupy
import cupyx
import numpy as np

from visionbridge.bundle.batches import Batch, Shapes
from visionbridge.bundle.manifest import Precision
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.batching import even_slices, find_repeats, windows
from visionbridge.runtime.device.decoding import Decoded, Decoder
from visionbridge.runtime.device.kernels import launch_copy_finite
from visionbridge.runtime.device.memory import RowsPool, Scratch
from visionbridge.runtime.device.tools import DeviceTools
from visionbridge.runtime.features import Array
from visionbridge.runtime.geometry.plans import Plan
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.tiling import follow

_UPLOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Pass:
    """The tower, ready for one shape."""

    inputs: Batch
    rows: Array
    """`[batch, tokens, hidden]`, float32."""
    launch: Callable[[], None]
    """Queues the work that fills `rows` from `inputs`."""

    def warm_up(self) -> None:
        """Launch before the inputs are filled. The tables still hold another shape's indices, so they are zeroed."""
        for table in self.inputs.tables.values():
            table.fill(0)
        self.launch()


class Runner(Protocol):
    """A tower on one stream."""

    capacity: int
    """The most input values that one pass takes."""

    def batch_limit(self, item: tuple[int, ...]) -> int:
        """How many inputs of this shape go into one pass. Raises if none does."""

    def prepare(self, shapes: Shapes) -> Pass: ...


class DeviceLane:
    """Its methods expect its device, and `stream`, to be the current ones."""

    def __init__(self, device: int, precision: Precision, rows: RowsPool, make_runner: Callable[[Any], Runner]) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self.gpu_jpeg = False
        self._compute = cupy.cuda.Stream(non_blocking=True)
        self._ready, self._consumed = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self._precision, self._rows = precision, rows
        self.runner = make_runner(self._compute)
        self._decoder, self._tools, self._scratch = Decoder(device, self.stream), DeviceTools(), Scratch()
        self._uploads: deque[tuple[Any, np.ndarray]] = deque()
        # The GPU writes this straight into pinned memory, so reading it needs no copy.
        self._alarm = cupyx.zeros_pinned(1, np.int32)
        mapped = cupy.cuda.UnownedMemory(self._alarm.ctypes.data, self._alarm.nbytes, self._alarm, device)
        self._device_alarm = cupy.ndarray(1, np.int32, cupy.cuda.MemoryPointer(mapped, 0))

    def tiles(self, jobs: Iterable[Job]) -> Iterator[tuple[list[tuple[Job, Plan]], Array]]:
        jobs, again = tee(jobs)
        for group in self._decoder.groups((job.source for job in jobs), self.gpu_jpeg):
            planned = [(job, job.plan(*image.size), image) for image, job in zip(group, again, strict=False)]
            for window in windows(planned, lambda item: math.prod(item[1].shape), self.runner.capacity):
                tiles = self._scratch.get("tiles", (sum(plan.tiles for _, plan, _ in window), *window[0][1].shape[1:]))
                start = 0
                for _, plan, image in window:
                    follow(plan, self._upright(image), self._tools, tiles[start : start + plan.tiles])
                    start += plan.tiles
                yield [item[:2] for item in window], tiles

    def join(self, items: Sequence[Array]) -> Array:
        if len(items) == 1:
            return items[0]
        return cupy.concatenate(items, out=self._scratch.get("joined", (sum(map(len, items)), *items[0].shape[1:])))

    def run(self, batch: Batch, merge_equal: bool = False) -> Array:
        items = self._upload(self._decoder.pinned(batch.items)) if isinstance(batch.items, np.ndarray) else batch.items
        tables = {name: self._upload(self._decoder.pinned(table), name) for name, table in batch.tables.items()}
        if not (merge_equal and (repeats := find_repeats(items))):
            return self._passes(Batch(items, tables), self._rows.empty)
        different = self._scratch.get("different tiles", (len(repeats.firsts), *items.shape[1:]), items.dtype)
        items.take(cupy.asarray(repeats.firsts), axis=0, out=different)
        rows = self._passes(Batch(different, tables), partial(self._scratch.get, "different rows", dtype=np.float32))
        every = self._rows.empty((len(items), *rows.shape[1:]))
        with self._compute:
            return rows.take(cupy.asarray(repeats.positions), axis=0, out=every)

    def finish(self) -> None:
        if self.drain():
            raise NotFiniteError(self._precision)

    def drain(self) -> bool:
        """Wait for all that is queued, and say whether any row was not finite."""
        self._compute.synchronize()
        self.stream.synchronize()
        self._uploads.clear()
        alarm, self._alarm[0] = bool(self._alarm[0]), 0
        return alarm

    def copy(self, rows: Array, on_device: bool = False) -> Array:
        if not on_device:
            return rows.get()
        rows, copy = cupy.ascontiguousarray(rows), self._rows.empty(rows.shape)
        copy.data.copy_from_device_async(rows.data, rows.nbytes, self.stream)
        self.stream.synchronize()  # it may go into the cache, where another lane reads it
        return copy

    def _passes(self, whole: Batch, empty: Callable[[tuple[int, ...]], Array]) -> Array:
        rows = None
        self._ready.record(self.stream)
        self._compute.wait_event(self._ready)
        with self._compute:
            for part in even_slices(len(whole), self.runner.batch_limit(whole.items.shape[1:])):
                batch = whole[part]
                tower = self.runner.prepare(batch.shapes)
                tables: list[tuple[Array, Array]] = [
                    (tower.inputs.tables[name], table) for name, table in batch.tables.items()
                ]
                for target, source in (tower.inputs.items, batch.items), *tables:
                    target.data.copy_from_device_async(source.data, source.nbytes, self._compute)
                self._consumed.record(self._compute)
                tower.launch()
                # After the launch, so that the GPU is already at work.
                rows = empty((len(whole), *tower.rows.shape[1:])) if rows is None else rows
                launch_copy_finite(tower.rows.ravel(), rows[part].ravel(), self._device_alarm, tower.rows.size)
        self.stream.wait_event(self._consumed)  # the next tiles overwrite these
        return rows

    def _upright(self, image: Decoded) -> Array:
        pixels = self._upload(image.pixels) if isinstance(image.pixels, np.ndarray) else image.pixels
        return self._tools.upright(pixels, image.orientation)

    def _upload(self, pinned: np.ndarray, name: str = "upload") -> Array:
        if len(self._uploads) == _UPLOADS_IN_FLIGHT:
            self._uploads[0][0].synchronize()
            self._uploads.popleft()
        uploaded = self._scratch.get(name, pinned.shape, pinned.dtype)
        uploaded.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
        self._uploads.append((self.stream.record(), pinned))  # or its memory would be reused during the copy
        return uploaded
