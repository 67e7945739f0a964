"""The GPU path with the tower under `torch.compile` and CUDA graphs, for a GPU that has PyTorch and no TensorRT."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Manifest, Precision, parse_precision
from visionbridge.engines.gpu import require_gpu
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.runtime import Encoder
from visionbridge.runtime.device.backend import DeviceBackend
from visionbridge.runtime.device.graphs import RecurringShapes
from visionbridge.runtime.device.lane import Pass
from visionbridge.runtime.device.memory import CAPTURE_LOCK
from visionbridge.runtime.encoder import DEFAULT_CACHE_BYTES

_DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}


def compiled_encoder(
    bundle: PathLike,
    tower: torch.nn.Module,
    precision: str = "fp16",
    device: int = 0,
    max_batch: int = 32,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    gpu_jpeg: bool = True,
) -> Encoder:
    """An `Encoder` that runs a copy of `tower`, from `visionbridge.export.load_tower_module`.

    It compiles the tower and runs the bundle's probes before it returns.
    """
    opened, wanted, gpu = Bundle.open(bundle), parse_precision(precision), require_gpu(device)
    if wanted not in _DTYPES or opened.manifest.geometry is None:
        raise VisionBridgeError("A compiled encoder takes a bundle for images, and precision fp16 or bf16.")
    if not torch.cuda.is_available():
        raise UnavailableError("This build of PyTorch has no CUDA.")
    module = copy.deepcopy(tower).to(f"cuda:{device}", _DTYPES[wanted]).eval().requires_grad_(False)
    runner = partial(_Runner, torch.compile(module, fullgraph=True), opened.manifest, max_batch, device)
    backend = DeviceBackend("torch", wanted, f"PyTorch {torch.__version__}", gpu, runner, lambda item: max_batch)
    return Encoder(opened, backend.start(opened, gpu_jpeg), cache_bytes)


class _Runner:
    def __init__(
        self, tower: Callable[..., torch.Tensor], manifest: Manifest, max_batch: int, device: int, stream: Any
    ) -> None:
        self._tower, self._max_batch = tower, max_batch
        self._stream = torch.cuda.ExternalStream(stream.ptr, device)
        self._pool = torch.cuda.graph_pool_handle()  # graphs on one stream never overlap, so they can share memory
        inputs, rows = ((max_batch, *map(int, spec.shape[1:])) for spec in (manifest.inputs[0], manifest.output))
        with torch.cuda.stream(self._stream):
            self._inputs = torch.zeros(inputs, dtype=torch.uint8, device=device)
            self._rows = torch.zeros(rows, dtype=torch.float32, device=device)
        self._views = cupy.from_dlpack(self._inputs), cupy.from_dlpack(self._rows)
        self.prepare = RecurringShapes(lambda shape: self._pass(shape[0], partial(self._run, shape[0])), self._capture)

    def batch_limit(self, item: tuple[int, ...]) -> int:
        return self._max_batch

    def _pass(self, batch: int, work: Callable[[], None]) -> Pass:
        def launch() -> None:
            with torch.cuda.stream(self._stream):
                work()

        return Pass(self._views[0][:batch], self._views[1][:batch], launch)

    @torch.no_grad()
    def _run(self, batch: int) -> None:
        inputs = self._inputs[:batch].detach()
        torch._dynamo.maybe_mark_dynamic(inputs, 0)
        with CAPTURE_LOCK:  # compiling times kernels, for which it synchronizes the device
            self._rows[:batch].copy_(self._tower(inputs))

    def _capture(self, shape: tuple[int, ...]) -> Pass:
        self._pass(shape[0], partial(self._run, shape[0])).launch()  # this thread may have no cuBLAS handle yet
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._run(shape[0])
        return self._pass(shape[0], graph.replay)
