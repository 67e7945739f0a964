"""One call's way through the GPU. One stream prepares the next tiles while another runs the tower on the last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import cupy
import cupyx
import numpy as np

from visionbridge.bundle.manifest import Geometry, Precision
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.batching import even_slices, find_repeats, windows
from visionbridge.runtime.device.decoding import Decoded, Decoder
from visionbridge.runtime.device.kernels import launch_copy_finite
from visionbridge.runtime.device.memory import RowsPool, Scratch
from visionbridge.runtime.device.tools import DeviceTools
from visionbridge.runtime.features import Array
from visionbridge.runtime.geometry import Plan, plan_image
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.tiling import follow

_UPLOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Pass:
    """The tower, ready for one shape."""

    inputs: Array
    rows: Array
    """`[batch, tokens, hidden]`, float32."""
    launch: Callable[[], None]
    """Queues the work that fills `rows` from `inputs`."""


class Runner(Protocol):
    """A tower on one stream."""

    def batch_limit(self, item: tuple[int, ...]) -> int:
        """How many inputs of this shape go into one pass. Raises if none does."""

    def prepare(self, shape: tuple[int, ...]) -> Pass: ...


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

    def tiles(self, sources: Iterable[ImageSource], geometry: Geometry) -> Iterator[tuple[list[Plan], Array]]:
        tile = geometry.tile[1], geometry.tile[0], 3
        limit = self.runner.batch_limit(tile)
        for group in self._decoder.groups(sources, self.gpu_jpeg):
            planned = [(image, plan_image(geometry, *image.size)) for image in group]
            for window in windows(planned, lambda item: item[1].tiles, limit):
                tiles = self._scratch.get("tiles", (sum(plan.tiles for _, plan in window), *tile))
                start = 0
                for image, plan in window:
                    follow(plan, self._upright(image), self._tools, tiles[start : start + plan.tiles])
                    start += plan.tiles
                yield [plan for _, plan in window], tiles

    def run(self, inputs: Array, merge_equal: bool = False) -> Array:
        if isinstance(inputs, np.ndarray):
            inputs = self._upload(self._decoder.pinned(inputs))
        if not (merge_equal and (repeats := find_repeats(inputs))):
            return self._passes(inputs, self._rows.empty)
        different = self._scratch.get("different tiles", (len(repeats.firsts), *inputs.shape[1:]), inputs.dtype)
        inputs.take(cupy.asarray(repeats.firsts), axis=0, out=different)
        rows = self._passes(different, lambda shape: self._scratch.get("different rows", shape, np.float32))
        every = self._rows.empty((len(inputs), *rows.shape[1:]))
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
        copy = self._rows.empty(rows.shape)
        copy.data.copy_from_device_async(rows.data, rows.nbytes, self.stream)
        self.stream.synchronize()  # it may go into the cache, where another lane reads it
        return copy

    def _passes(self, inputs: Array, empty: Callable[[tuple[int, ...]], Array]) -> Array:
        rows = None
        self._ready.record(self.stream)
        self._compute.wait_event(self._ready)
        with self._compute:
            for part in even_slices(len(inputs), self.runner.batch_limit(inputs.shape[1:])):
                batch = inputs[part]
                tower = self.runner.prepare(batch.shape)
                tower.inputs.data.copy_from_device_async(batch.data, batch.nbytes, self._compute)
                self._consumed.record(self._compute)
                tower.launch()
                # After the launch, so that the GPU is already at work.
                rows = empty((len(inputs), *tower.rows.shape[1:])) if rows is None else rows
                launch_copy_finite(tower.rows.ravel(), rows[part].ravel(), self._device_alarm, tower.rows.size)
        self.stream.wait_event(self._consumed)  # the next tiles overwrite these
        return rows

    def _upright(self, image: Decoded) -> Array:
        pixels = self._upload(image.pixels) if isinstance(image.pixels, np.ndarray) else image.pixels
        return self._tools.upright(pixels, image.orientation)

    def _upload(self, pinned: np.ndarray) -> Array:
        if len(self._uploads) == _UPLOADS_IN_FLIGHT:
            self._uploads[0][0].synchronize()
            self._uploads.popleft()
        uploaded = self._scratch.get("upload", pinned.shape, pinned.dtype)
        uploaded.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
        self._uploads.append((self.stream.record(), pinned))  # or its memory would be reused during the copy
        return uploaded
