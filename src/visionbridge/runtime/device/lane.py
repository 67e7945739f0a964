"""One call's way through the GPU. One stream prepares the next tiles while another runs the tower on the last."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any

import cupy
import cupyx
import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.manifest import Precision, Profile
from visionbridge.engines.profiles import require_profile
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.batching import even_slices, find_repeats, windows
from visionbridge.runtime.device.decoding import Decoded, Decoder
from visionbridge.runtime.device.graphs import RecurringShapes, Runner
from visionbridge.runtime.device.kernels import launch_copy_finite
from visionbridge.runtime.device.memory import RowsPool, Scratch
from visionbridge.runtime.device.repeats import may_repeat
from visionbridge.runtime.device.tools import DeviceTools
from visionbridge.runtime.features import Array
from visionbridge.runtime.geometry.plans import Plan
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.tiling import follow

_BYTES_IN_FLIGHT = 256 * 2**20
"""The host runs ahead of the GPU until this much pinned memory waits to be uploaded."""


@dataclass(frozen=True)
class Tower:
    """What a lane is made from."""

    precision: Precision
    profiles: Mapping[int, Profile]
    make_runner: Callable[[Any], Runner]
    """It is given the stream."""
    rebuild: str | None = None
    """The command that builds the engine again."""


class DeviceLane:
    """It is made with its device current, and used within `working`."""

    def __init__(self, device: int, tower: Tower, rows: RowsPool, threads: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._compute = cupy.cuda.Stream(non_blocking=True)
        self._ready, self._consumed = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self._precision, self._rebuild, self._rows = tower.precision, tower.rebuild, rows
        self.runner = tower.make_runner(self._compute)
        self.profiles, self.graphs, self.gpu_jpeg = tower.profiles, RecurringShapes(self.runner), False
        # For CuPy's own temporaries, which its default pool would keep for a stream that is gone.
        self._pool = cupy.cuda.MemoryPool()
        self._batches, self._images = Scratch(), Scratch()
        self._capacity = max(math.prod(profile.largest) for profile in tower.profiles.values())
        self._batches.get("tiles", (self._capacity,))
        self.decoder, self._tools = Decoder(device, self.stream, threads), DeviceTools(self._images)
        self._uploads: deque[tuple[Any, np.ndarray]] = deque()
        self._bytes_in_flight, self._may_repeat = 0, False
        # The GPU writes this straight into pinned memory, so reading it needs no copy.
        self._alarm = cupyx.zeros_pinned(1, np.int32)
        mapped = cupy.cuda.UnownedMemory(self._alarm.ctypes.data, self._alarm.nbytes, self._alarm, device)
        self._device_alarm = cupy.ndarray(1, np.int32, cupy.cuda.MemoryPointer(mapped, 0))

    @contextmanager
    def working(self) -> Iterator[None]:
        """After the block, the results are complete on every stream, and a call that failed has left nothing behind."""
        try:
            with self.stream, cupy.cuda.using_allocator(self._pool.malloc):
                yield
        finally:
            self.drain()
            self._images.trim()

    def close(self) -> None:
        """Drop all that it holds, since a traceback may keep the lane itself alive."""
        vars(self).clear()

    def tiles(self, jobs: Iterable[Job]) -> Iterator[tuple[list[tuple[Job, Plan]], Array]]:
        jobs, again = tee(jobs)
        for group in self.decoder.groups((job.source for job in jobs), self.gpu_jpeg):
            planned = [(job, job.plan(*image.size), image) for image, job in zip(group, again, strict=False)]
            for window in windows(planned, lambda item: math.prod(item[1].shape), self._capacity):
                tiles = self._batches.get("tiles", (sum(plan.tiles for _, plan, _ in window), *window[0][1].shape[1:]))
                start = 0
                for _, plan, image in window:
                    follow(plan, self._upright(image), self._tools, tiles[start : start + plan.tiles])
                    start += plan.tiles
                self._may_repeat = may_repeat((image, plan) for _, plan, image in window)
                yield [item[:2] for item in window], tiles

    def join(self, items: Sequence[Array]) -> Array:
        if len(items) == 1:
            return items[0]
        return cupy.concatenate(items, out=self._batches.get("joined", (sum(map(len, items)), *items[0].shape[1:])))

    def run(self, batch: Batch, merge_equal: bool = False) -> Array:
        items = batch.items
        if isinstance(items, np.ndarray):
            items = self._upload(self.decoder.pinned(items), self._batches, "tiles")
        tables = {
            name: self._upload(self.decoder.pinned(table), self._batches, name) for name, table in batch.tables.items()
        }
        if not (merge_equal and self._may_repeat and (repeats := find_repeats(items))):
            return self._passes(Batch(items, tables), self._rows.empty)
        different = self._batches.get("different tiles", (len(repeats.firsts), *items.shape[1:]), items.dtype)
        items.take(cupy.asarray(repeats.firsts), axis=0, out=different)
        rows = self._passes(Batch(different, tables), partial(self._batches.get, "different rows", dtype=np.float32))
        every = self._rows.empty((len(items), *rows.shape[1:]))
        with self._compute:
            return rows.take(cupy.asarray(repeats.positions), axis=0, out=every)

    def finish(self) -> None:
        if self.drain():
            raise NotFiniteError(self._precision)

    def drain(self) -> bool:
        """Wait for all that is queued, and say whether any embedding was not finite."""
        self._compute.synchronize()
        self.stream.synchronize()
        self._uploads.clear()
        self._bytes_in_flight = 0
        alarm, self._alarm[0] = bool(self._alarm[0]), 0
        return alarm

    def copy(self, rows: Array, on_device: bool = False) -> Array:
        if not on_device:
            return rows.get()
        rows, copy = cupy.ascontiguousarray(rows), self._rows.empty(rows.shape)
        copy.data.copy_from_device_async(rows.data, rows.nbytes, self.stream)
        return copy

    def _passes(self, whole: Batch, empty: Callable[[tuple[int, ...]], Array]) -> Array:
        rows, profile = None, require_profile(self.profiles, whole.items.shape[1:], self._rebuild)
        self._ready.record(self.stream)
        self._compute.wait_event(self._ready)
        with self._compute:
            for part in even_slices(len(whole), self.profiles[profile].largest[0]):
                batch = whole[part]
                tower = self.graphs(batch.shapes, profile)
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
        pixels = image.pixels
        if isinstance(pixels, np.ndarray):
            pixels = self._upload(pixels, self._images, "upload")
        return self._tools.upright(pixels, image.orientation)

    def _upload(self, pinned: np.ndarray, scratch: Scratch, name: str) -> Array:
        while self._uploads and self._bytes_in_flight + pinned.nbytes > _BYTES_IN_FLIGHT:
            self._uploads[0][0].synchronize()
            self._bytes_in_flight -= self._uploads.popleft()[1].nbytes
        uploaded = scratch.get(name, pinned.shape, pinned.dtype)
        uploaded.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
        self._uploads.append((self.stream.record(), pinned))  # or its memory would be reused during the copy
        self._bytes_in_flight += pinned.nbytes
        return uploaded
