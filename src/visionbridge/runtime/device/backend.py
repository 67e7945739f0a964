"""A backend whose rows stay on the GPU: a pool of lanes around any `Runner`."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from PIL import Image

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_rows
from visionbridge.bundle.limits import has_margin
from visionbridge.bundle.manifest import GateResult, Manifest, Precision
from visionbridge.engines.gpu import Gpu
from visionbridge.errors import BackendError, summary
from visionbridge.progress import log
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.device.decoding import has_gpu_jpeg
from visionbridge.runtime.device.lane import DeviceLane, Runner
from visionbridge.runtime.device.memory import RowsPool
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.jobs import Job, Options
from visionbridge.runtime.passes import run_jobs
from visionbridge.runtime.proving import prove

# Two keep the GPU busy while one call is on the host. More would only take memory.
_LANES = 2
# The share of the gate's allowance that the drawn JPEGs may use. Photos move SmolVLM's rows up to twice as far.
_JPEG_MARGIN = 1 / 3


class DeviceBackend(Backend):
    gpu: Gpu

    def __init__(
        self,
        name: str,
        precision: Precision,
        library: str,
        gpu: Gpu,
        make_runner: Callable[[Any], Runner],
        max_batch: Callable[[tuple[int, ...]], int],
    ) -> None:
        self.name, self.precision, self.gpu = name, precision, gpu
        self.description = f"{library} on {gpu.name}"
        self.jpeg_check: GateResult | None = None
        self._make_runner, self._max_batch = make_runner, max_batch
        self._rows = RowsPool(gpu.index)
        self._idle: list[DeviceLane] = []
        self._slots = threading.Semaphore(_LANES)

    def max_batch(self, item: tuple[int, ...]) -> int:
        return self._max_batch(item)

    @contextmanager
    def lane(self) -> Iterator[DeviceLane]:
        with self._slots, cupy.cuda.Device(self.gpu.index):
            try:
                lane = self._take()
                lane.gpu_jpeg = self.gpu_jpeg
                try:
                    with lane.stream:
                        yield lane
                finally:
                    lane.drain()  # so that rows are complete on every stream, and a failed call leaves nothing behind
                    self._idle.append(lane)
            except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.memory.OutOfMemoryError) as error:
                raise BackendError(f"CUDA failed on {self.gpu.name}: {summary(error)}") from error

    def start(self, bundle: Bundle, gpu_jpeg: bool) -> "DeviceBackend":
        """Run the probes, and decode JPEG on the GPU if this tower's rows then stay well inside their gate."""
        prove(bundle, self)
        if gpu_jpeg and bundle.manifest.geometry is not None and self.precision == "fp16" and has_gpu_jpeg():
            try:
                self.jpeg_check = self._compare_decoders(bundle.manifest)
            except (ImportError, RuntimeError) as error:
                log.warning("JPEG is decoded on the CPU, since nvImageCodec failed: %s", summary(error))
                return self
            self.gpu_jpeg = has_margin(self.jpeg_check, _JPEG_MARGIN)
            if self.gpu_jpeg:
                self.description += ", decoding JPEG with nvImageCodec"
            else:
                log.warning("JPEG is decoded on the CPU, since nvImageCodec would move this tower's rows too far.")
        return self

    def _take(self) -> DeviceLane:
        try:
            return self._idle.pop()
        except IndexError:
            return DeviceLane(self.gpu.index, self.precision, self._rows, self._make_runner)

    def _compare_decoders(self, manifest: Manifest) -> GateResult:
        """Each image must pass alone, so that an easy one cannot carry a hard one."""
        # Decoders differ most in smooth gradients, and at coloured edges.
        smooth = scene(12, 9, 2).resize((640, 480), Image.Resampling.BICUBIC)
        results = []
        for image in scene(640, 480, 0), scene(1600, 1200, 1), smooth:
            file = io.BytesIO()
            image.save(file, "JPEG", quality=85)
            source = ImageSource.read(file.getvalue())
            pair = self._rows_of(source, manifest, True), self._rows_of(source, manifest, False)
            results.append(compare_rows([pair], self.precision))
        return min(results, key=lambda result: (has_margin(result, _JPEG_MARGIN), result.metrics.get("mean_cosine", 0)))

    def _rows_of(self, source: ImageSource, manifest: Manifest, gpu_jpeg: bool) -> np.ndarray:
        instruction = (0,) if manifest.instruction else None
        with self.lane() as lane:
            lane.gpu_jpeg = gpu_jpeg
            (image,) = run_jobs(lane, [Job(source, manifest, Options(instruction=instruction))])
            return lane.copy(image.embeddings)
