"""A backend whose embeddings stay on the GPU: a pool of lanes around any `Runner`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cupy

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import GateResult
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.profiles import batch_of
from visionbridge.errors import BackendError, summary
from visionbridge.runtime.backends.base import Backend, ClosedError
from visionbridge.runtime.device.checks import check_gpu_jpeg, check_resizing
from visionbridge.runtime.device.graphs import RecurringShapes
from visionbridge.runtime.device.lane import DeviceLane, Tower
from visionbridge.runtime.device.memory import RowsPool
from visionbridge.runtime.proving import prove

# Two keep the GPU busy while one call is on the host. More would only take memory.
_LANES = 2
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class DeviceBackend(Backend):
    """It takes every lane's memory as it is made. Nothing in it refers back to it, so dropping it frees them."""

    gpu: Gpu

    def __init__(self, name: str, library: str, gpu: Gpu, tower: Tower, threads: int) -> None:
        super().__init__()
        self.name, self.precision, self.gpu = name, tower.precision, gpu
        self.description = f"{library} on {gpu.name}"
        self.jpeg_check: GateResult | None = None
        self._profiles = tower.profiles
        self._slots, self._closing = threading.Semaphore(_LANES), threading.Lock()
        with self._on_gpu():
            self._rows = RowsPool(gpu.index)
            self._idle = [DeviceLane(gpu.index, tower, self._rows, threads) for _ in range(_LANES)]

    def max_batch(self, item: tuple[int, ...]) -> int:
        return batch_of(self._profiles, item)

    @contextmanager
    def lane(self) -> Iterator[DeviceLane]:
        self.refuse_after_fork()
        with self._slots:
            if not self._idle:
                raise ClosedError
            lane = self._idle.pop()  # the one used last, whose graphs a lone caller's shapes are in
            try:
                lane.gpu_jpeg, lane.profiles = self.gpu_jpeg, self._profiles
                with self._on_gpu(), lane.working():
                    yield lane
            finally:
                self._idle.append(lane)

    def close(self) -> None:
        if self.is_inherited:
            return
        with self._closing, ExitStack() as stack:
            for _ in range(_LANES):
                stack.enter_context(self._slots)
            with self._on_gpu():
                while self._idle:
                    self._idle.pop().close()
                self._rows.release()
                cupy.get_default_pinned_memory_pool().free_all_blocks()

    def start(self, bundle: Bundle, gpu_jpeg: bool) -> "DeviceBackend":
        """Run the checks that come before serving. If one fails, the memory is freed."""
        try:
            self._prove(bundle)
            if gpu_jpeg and bundle.manifest.geometry is not None and self.precision == "fp16":
                self.jpeg_check, self.gpu_jpeg = check_gpu_jpeg(self._next_lane, bundle.manifest)
                self.description += ", decoding JPEG with nvImageCodec" * self.gpu_jpeg
        except BaseException:
            self.close()
            raise
        for lane in self._idle:  # the checks' shapes are not the traffic's
            lane.graphs = RecurringShapes(lane.runner)
        return self

    def _prove(self, bundle: Bundle) -> None:
        """On each lane, with each profile alone: it has kernels of its own, and the probes would all take the first."""
        profiles = self._profiles
        for number in range(_LANES):
            with self._next_lane() as lane:
                if bundle.manifest.geometry is not None:
                    check_resizing(lane, bundle.manifest, self.description)
            for index, profile in profiles.items():
                # One probe also goes through a CUDA graph, so that a fault in capturing shows now.
                lane.graphs = RecurringShapes(lane.runner, graphs=int(number == index == 0), sightings=1)
                self._profiles = {index: profile}
                prove(bundle, self)
            self._profiles = profiles

    @contextmanager
    def _next_lane(self) -> Iterator[DeviceLane]:
        """Another lane than the last. Only for while there are no callers."""
        self._idle.insert(0, self._idle.pop())
        with self.lane() as lane:
            yield lane

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        cuda = cupy.cuda
        try:
            with cuda.Device(self.gpu.index):
                yield
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, cuda.memory.OutOfMemoryError) as error:
            is_full = getattr(error, "status", _OUT_OF_MEMORY) == _OUT_OF_MEMORY
            fix = ". Free some of its memory, or lower the tiles or tokens in a batch." * is_full
            raise BackendError(f"CUDA failed on {self.gpu.name}: {summary(error).rstrip('.')}{fix}") from error
