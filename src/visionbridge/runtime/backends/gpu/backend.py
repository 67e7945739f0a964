"""A backend whose embeddings stay on the GPU: a pool of sessions around any `Runner`."""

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
from visionbridge.runtime.backends.gpu.checks import check_gpu_jpeg, check_resizing
from visionbridge.runtime.backends.gpu.graphs import RecurringShapes
from visionbridge.runtime.backends.gpu.memory import EmbeddingsPool
from visionbridge.runtime.backends.gpu.session import GpuSession, TowerSpec
from visionbridge.runtime.backends.self_check import self_check

# Two keep the GPU busy while one call is on the host. More would only take memory.
_SESSIONS = 2
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class GpuBackend(Backend):
    """It takes every session's memory as it is made. Nothing in it refers back to it, so dropping it frees them."""

    gpu: Gpu

    def __init__(self, name: str, library: str, gpu: Gpu, tower: TowerSpec, threads: int) -> None:
        super().__init__(name, tower.precision, f"{library} on {gpu.name}", threads, gpu)
        self.jpeg_check: GateResult | None = None
        self._profiles = tower.profiles
        self._slots, self._closing = threading.Semaphore(_SESSIONS), threading.Lock()
        with self._on_gpu():
            self._embeddings = EmbeddingsPool(gpu.index)
            self._idle = [GpuSession(gpu.index, tower, self._embeddings, threads) for _ in range(_SESSIONS)]

    def max_batch(self, item: tuple[int, ...]) -> int:
        return batch_of(self._profiles, item)

    @contextmanager
    def session(self) -> Iterator[GpuSession]:
        self.refuse_after_fork()
        with self._slots:
            if not self._idle:
                raise ClosedError
            session = self._idle.pop()  # the one used last, whose graphs a lone caller's shapes are in
            try:
                session.gpu_jpeg, session.profiles = self.gpu_jpeg, self._profiles
                with self._on_gpu(), session.working():
                    yield session
            finally:
                self._idle.append(session)

    def close(self) -> None:
        if self.is_inherited:
            return
        with self._closing, ExitStack() as stack:
            for _ in range(_SESSIONS):
                stack.enter_context(self._slots)
            with self._on_gpu():
                while self._idle:
                    self._idle.pop().close()
                self._embeddings.release()
                cupy.get_default_pinned_memory_pool().free_all_blocks()

    def start(self, bundle: Bundle, gpu_jpeg: bool) -> "GpuBackend":
        """Run the checks that come before serving. If one fails, the memory is freed."""
        try:
            self._self_check(bundle)
            if gpu_jpeg and bundle.manifest.geometry is not None and self.precision == "fp16":
                self.jpeg_check, self.gpu_jpeg = check_gpu_jpeg(self._next_session, bundle.manifest)
                self.description += ", decoding JPEG with nvImageCodec" * self.gpu_jpeg
        except BaseException:
            self.close()
            raise
        for session in self._idle:  # the checks' shapes are not the traffic's
            session.graphs = RecurringShapes(session.runner)
        return self

    def _self_check(self, bundle: Bundle) -> None:
        """Run the probes on each session and each profile, since every profile has kernels of its own."""
        profiles = self._profiles
        for number in range(_SESSIONS):
            with self._next_session() as session:
                if bundle.manifest.geometry is not None:
                    check_resizing(session, bundle.manifest, self.description)
            for index, profile in profiles.items():
                # One probe also goes through a CUDA graph, so that a fault in capturing shows now.
                session.graphs = RecurringShapes(session.runner, graphs=int(number == index == 0), sightings=1)
                self._profiles = {index: profile}
                self_check(bundle, self)
            self._profiles = profiles

    @contextmanager
    def _next_session(self) -> Iterator[GpuSession]:
        """Another session than the last. Only for while there are no callers."""
        self._idle.insert(0, self._idle.pop())
        with self.session() as session:
            yield session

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
