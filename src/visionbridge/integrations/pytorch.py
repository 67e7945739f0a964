"""The GPU path with the tower under `torch.compile` and CUDA graphs, for a GPU that has PyTorch and no TensorRT."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cupy
import torch

from visionbridge.bundle.batches import Batch, Shape, Shapes
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Manifest, Precision, Profile, parse_precision
from visionbridge.engines.gpu import require_gpu
from visionbridge.engines.profiles import batch_limit, batch_of, largest_shapes, make_profiles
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
    profiles = dict(enumerate(make_profiles(opened.manifest, max_batch, None)))
    runner = partial(_Runner, torch.compile(module, fullgraph=True), opened.manifest, profiles, device)
    library = f"PyTorch {torch.__version__}"
    backend = DeviceBackend("torch", wanted, library, gpu, runner, partial(batch_of, profiles))
    return Encoder(opened, backend.start(opened, gpu_jpeg), cache_bytes)


class _Runner:
    def __init__(
        self,
        tower: Callable[..., torch.Tensor],
        manifest: Manifest,
        profiles: Mapping[int, Profile],
        device: int,
        stream: Any,
    ) -> None:
        self._tower, self._manifest, self._profiles = tower, manifest, profiles
        self._stream = torch.cuda.ExternalStream(stream.ptr, device)
        self._pool = torch.cuda.graph_pool_handle()  # graphs on one stream never overlap, so they can share memory
        sizes: dict[str, int] = {}
        for profile in profiles.values():
            for name, shape in self._named(largest_shapes(profile)).items():
                sizes[name] = max(sizes.get(name, 0), math.prod(shape))
        self.capacity = sizes[manifest.inputs[0].name]
        with torch.cuda.stream(self._stream):
            self._buffers = {
                spec.name: torch.zeros(sizes[spec.name], dtype=getattr(torch, spec.dtype), device=device)
                for spec in (*manifest.inputs, manifest.output)
            }
        self._shared = {name: cupy.from_dlpack(buffer) for name, buffer in self._buffers.items()}
        self.prepare = RecurringShapes(lambda shapes: self._pass(shapes, partial(self._run, shapes)), self._capture)

    def batch_limit(self, item: Shape) -> int:
        return batch_limit(self._profiles, item, "Pass a smaller max_tokens to `encode`.")

    def _named(self, shapes: Shapes) -> dict[str, Shape]:
        manifest, items = self._manifest, shapes.items
        rows = items[0], manifest.rows_per_item or items[1] * (1 + manifest.deepstack), manifest.hidden_size
        return {manifest.inputs[0].name: items, **dict(shapes.tables), manifest.output.name: rows}

    def _views(self, buffers: Mapping[str, Any], shapes: Shapes) -> tuple[Batch, Any]:
        views = {name: buffers[name][: math.prod(shape)].reshape(shape) for name, shape in self._named(shapes).items()}
        rows = views.pop(self._manifest.output.name)
        return Batch(views.pop(self._manifest.inputs[0].name), views), rows

    def _pass(self, shapes: Shapes, work: Callable[[], None]) -> Pass:
        def launch() -> None:
            with torch.cuda.stream(self._stream):
                work()

        return Pass(*self._views(self._shared, shapes), launch)

    @torch.no_grad()
    def _run(self, shapes: Shapes) -> None:
        batch, rows = self._views(self._buffers, shapes)
        given: dict[str, Any] = {self._manifest.inputs[0].name: batch.items, **batch.tables}
        inputs = [given[spec.name].detach() for spec in self._manifest.inputs]
        for spec, tensor in zip(self._manifest.inputs, inputs, strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, [i for i, axis in enumerate(spec.shape) if isinstance(axis, str)])
        with CAPTURE_LOCK:  # compiling times kernels, for which it synchronizes the device
            rows.copy_(self._tower(*inputs))

    def _capture(self, shapes: Shapes) -> Pass:
        self._pass(shapes, partial(self._run, shapes)).warm_up()  # this thread may have no cuBLAS handle yet
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._run(shapes)
        return self._pass(shapes, graph.replay)
