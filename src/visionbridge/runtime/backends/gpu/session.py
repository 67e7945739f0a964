"""One call's way through the GPU. One stream prepares the next tiles while another runs the tower on the last."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.manifest import Precision, Profile
from visionbridge.engines.profiles import require_profile
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.backends.gpu import DeviceArray
from visionbridge.runtime.backends.gpu.decoding import Decoded, Decoder, share_of_group
from visionbridge.runtime.backends.gpu.graphs import RecurringShapes, Runner
from visionbridge.runtime.backends.gpu.kernels import launch_copy_finite
from visionbridge.runtime.backends.gpu.memory import EmbeddingsPool, Scratch
from visionbridge.runtime.backends.gpu.repeats import may_repeat
from visionbridge.runtime.backends.gpu.tools import GpuTools
from visionbridge.runtime.batching import Repeats, even_slices, windows
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.tiling import follow
from visionbridge.runtime.requests import ImageRequest
from visionbridge.runtime.session import PlannedImage, Window

_BYTES_IN_FLIGHT = 256 * 2**20
"""The host runs ahead of the GPU until this much pinned memory waits to be uploaded."""


@dataclass(frozen=True)
class TowerSpec:
    """What a session is made from."""

    precision: Precision
    profiles: Mapping[int, Profile]
    make_runner: Callable[[Any], Runner]
    """Makes the runner for a CUDA stream."""
    rebuild: str | None = None
    """The command that builds the engine again."""


class GpuSession:
    """It is made with its device current, and used within `working`."""

    def __init__(self, device: int, tower: TowerSpec, embeddings: EmbeddingsPool, threads: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._compute = cupy.cuda.Stream(non_blocking=True)
        self._ready, self._consumed = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self._precision, self._rebuild, self._embeddings = tower.precision, tower.rebuild, embeddings
        self.runner = tower.make_runner(self._compute)
        self.profiles, self.graphs, self.gpu_jpeg = tower.profiles, RecurringShapes(self.runner), False
        # For CuPy's own temporaries, which its default pool would keep for a stream that is gone.
        self._pool = cupy.cuda.MemoryPool()
        self._batches, self._images = Scratch(), Scratch()
        self._capacity = max(math.prod(profile.largest) for profile in tower.profiles.values())
        self._batches.get("tiles", (self._capacity,))
        self.decoder, self._tools = Decoder(device, self.stream, threads), GpuTools(self._images)
        self._uploads: deque[tuple[Any, np.ndarray]] = deque()
        self._bytes_in_flight, self.threads = 0, threads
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
        """Drop all that it holds, since a traceback may keep the session itself alive."""
        vars(self).clear()

    def memory(self, request: ImageRequest) -> int:
        return request.source.header().memory

    def decode(self, source: ImageSource) -> Decoded:
        return self.decoder.start(source, self.gpu_jpeg)

    def preprocess(self, image: Decoded, plan: PreprocessingPlan) -> Decoded:
        """All of a plan is done on the GPU."""
        return image

    def share_of_group(self, image: PlannedImage) -> float:
        return share_of_group(image.pixels)

    def make_tiles(self, group: Sequence[PlannedImage]) -> Iterator[Window]:
        self.decoder.finish([image.pixels for image in group])
        for images in windows(group, lambda image: math.prod(image.plan.shape), self._capacity):
            tiles = self._batches.get("tiles", (sum(image.plan.tiles for image in images), *images[0].plan.shape[1:]))
            start = 0
            for _, plan, decoded in images:
                follow(plan, self._upright(decoded), self._tools, tiles[start : start + plan.tiles])
                start += plan.tiles
            yield Window(images, tiles, may_repeat((decoded, plan) for _, plan, decoded in images))

    def join(self, items: Sequence[DeviceArray]) -> DeviceArray:
        if len(items) == 1:
            return items[0]
        return cupy.concatenate(items, out=self._batches.get("joined", (sum(map(len, items)), *items[0].shape[1:])))

    def run(self, batch: Batch, repeats: Repeats | None = None) -> DeviceArray:
        items = batch.items
        if isinstance(items, np.ndarray):
            items = self._upload(self.decoder.pinned(items), self._batches, "tiles")
        tables = {
            name: self._upload(self.decoder.pinned(table), self._batches, name) for name, table in batch.tables.items()
        }
        if repeats is None:
            return self._run_batches(Batch(items, tables), self._embeddings.empty)
        different = self._batches.get("different tiles", (len(repeats.firsts), *items.shape[1:]), items.dtype)
        items.take(cupy.asarray(repeats.firsts), axis=0, out=different)
        embeddings = self._run_batches(
            Batch(different, tables), partial(self._batches.get, "different embeddings", dtype=np.float32)
        )
        every = self._embeddings.empty((len(items), *embeddings.shape[1:]))
        with self._compute:
            return embeddings.take(cupy.asarray(repeats.positions), axis=0, out=every)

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

    def copy(self, embeddings: DeviceArray, on_device: bool = False) -> DeviceArray:
        if not on_device:
            return embeddings.get()
        embeddings, copy = cupy.ascontiguousarray(embeddings), self._embeddings.empty(embeddings.shape)
        copy.data.copy_from_device_async(embeddings.data, embeddings.nbytes, self.stream)
        return copy

    def _run_batches(self, whole: Batch, empty: Callable[[tuple[int, ...]], DeviceArray]) -> DeviceArray:
        embeddings, profile = None, require_profile(self.profiles, whole.items.shape[1:], self._rebuild)
        self._ready.record(self.stream)
        self._compute.wait_event(self._ready)
        with self._compute:
            for part in even_slices(len(whole), self.profiles[profile].largest[0]):
                batch = whole[part]
                tower = self.graphs(batch.shapes, profile)
                tables: list[tuple[DeviceArray, DeviceArray]] = [
                    (tower.inputs.tables[name], table) for name, table in batch.tables.items()
                ]
                for target, source in (tower.inputs.items, batch.items), *tables:
                    target.data.copy_from_device_async(source.data, source.nbytes, self._compute)
                self._consumed.record(self._compute)
                tower.launch()
                # After the launch, so that the GPU is already at work.
                embeddings = empty((len(whole), *tower.embeddings.shape[1:])) if embeddings is None else embeddings
                launch_copy_finite(
                    tower.embeddings.ravel(), embeddings[part].ravel(), self._device_alarm, tower.embeddings.size
                )
        self.stream.wait_event(self._consumed)  # the next tiles overwrite these
        return embeddings

    def _upright(self, image: Decoded) -> DeviceArray:
        pixels = image.pixels
        if isinstance(pixels, np.ndarray):
            pixels = self._upload(pixels, self._images, "upload")
        return self._tools.upright(pixels, image.orientation)

    def _upload(self, pinned: np.ndarray, scratch: Scratch, name: str) -> DeviceArray:
        while self._uploads and self._bytes_in_flight + pinned.nbytes > _BYTES_IN_FLIGHT:
            self._uploads[0][0].synchronize()
            self._bytes_in_flight -= self._uploads.popleft()[1].nbytes
        uploaded = scratch.get(name, pinned.shape, pinned.dtype)
        uploaded.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self.stream)
        self._uploads.append((self.stream.record(), pinned))  # or its memory would be reused during the copy
        self._bytes_in_flight += pinned.nbytes
        return uploaded
