"""The GPU path with the tower under `torch.compile` and CUDA graphs, for a GPU that has PyTorch and no TensorRT."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakSet

import cupy
import torch

from visionbridge.bundle.batches import Shapes
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Manifest, Precision, Profile, parse_precision
from visionbridge.engines.gpu import require_gpu
from visionbridge.engines.profiles import make_profiles
from visionbridge.environment import choose_threads
from visionbridge.errors import UnavailableError, VisionBridgeError, summary
from visionbridge.runtime import Encoder
from visionbridge.runtime.backends.gpu.backend import GpuBackend
from visionbridge.runtime.backends.gpu.graphs import Launch
from visionbridge.runtime.backends.gpu.memory import CAPTURE_LOCK, TowerBuffers
from visionbridge.runtime.backends.gpu.selection import using
from visionbridge.runtime.backends.gpu.session import TowerSpec
from visionbridge.runtime.encoder import DEFAULT_CACHE_BYTES

_DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_KEPT_IN_FP32 = "inv_freq", "std_bias", "std_scale"
"""Buffers that the models use in FP32. A rotary frequency's rounding is multiplied by the position, so it would grow
with the image, beyond the probes' reach."""
_COMPILATIONS = 32
"""Dynamo compiles again for each combination of axes that have length 1, and gives up after this many."""


def compiled_encoder(
    bundle: PathLike,
    tower: torch.nn.Module,
    precision: str = "fp16",
    device: int = 0,
    max_batch: int = 32,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    gpu_jpeg: bool = True,
    threads: int | None = None,
) -> Encoder:
    """Make an `Encoder` that runs the tower under `torch.compile` on a GPU.

    Args:
        bundle: The bundle's folder.
        tower: The module from `visionbridge.export.load_tower_module`. A copy of it is run.
        precision: `fp16` or `bf16`.
        device: The GPU's index.
        max_batch: The most tiles or pictures in one batch.
        cache_bytes: The memory for recent images' embeddings, or 0 for no cache.
        gpu_jpeg: Decode JPEGs on the GPU, if that passes its check at load.
        threads: As in `Encoder.load`.

    Returns:
        An encoder whose tower has been compiled, and has passed the bundle's probes.

    Raises:
        UnavailableError: There is no GPU that PyTorch and CuPy can share.
        GateError: The compiled tower fails the probes.
        VisionBridgeError: The bundle cannot be read or is a projector alone, or `precision` is another one.
    """
    opened, wanted, gpu = Bundle.open(bundle), parse_precision(precision), require_gpu(device)
    if wanted not in _DTYPES or opened.manifest.geometry is None:
        raise VisionBridgeError("A compiled encoder takes a bundle for images, and precision fp16 or bf16.")
    profiles = make_profiles(opened.manifest, max_batch, None)
    with using(gpu):
        module = in_half_precision(tower, _DTYPES[wanted]).to(torch_device())
    runner = partial(_Runner, partial(_compile(), module), opened.manifest, profiles)
    compiled = TowerSpec(wanted, dict(enumerate(profiles)), runner)
    backend = _Backend("torch", f"PyTorch {torch.__version__}", gpu, compiled, choose_threads(threads))
    return Encoder(opened, backend.start(opened, gpu_jpeg), cache_bytes)


def torch_device() -> torch.device:
    """CuPy's current GPU. Raises unless this build of PyTorch can share its memory."""
    try:
        return torch.from_dlpack(cupy.empty(1, cupy.uint8)).device
    except (AssertionError, RuntimeError) as error:
        raise UnavailableError(f"This build of PyTorch cannot use CUDA: {summary(error)}") from error


def in_half_precision(tower: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """A copy for inference."""
    module = copy.deepcopy(tower).to(dtype).eval().requires_grad_(False)
    for name, buffer in tower.named_buffers(remove_duplicate=False):
        if name.endswith(_KEPT_IN_FP32):
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, buffer.clone())
    return module


def _fill(tower: torch.nn.Module, embeddings: torch.Tensor, *inputs: torch.Tensor) -> None:
    embeddings.copy_(tower(*inputs))


def _compile() -> Callable[..., None]:
    """Dynamo counts compilations by code object, so each encoder gets a copy, and does not use up another's.

    Only the axes that we mark are dynamic. Left to itself, it would free any that differs from another tower's.
    """
    return torch.compile(FunctionType(_fill.__code__.replace(), globals()), fullgraph=True, dynamic=False)


class _Backend(GpuBackend):
    def close(self) -> None:
        super().close()
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


class _Runner:
    def __init__(self, fill: Callable[..., None], manifest: Manifest, profiles: Iterable[Profile], stream: Any) -> None:
        self._fill, self._buffers = fill, TowerBuffers(manifest, profiles)
        self._specs = manifest.output, *manifest.inputs
        self._stream = torch.cuda.ExternalStream(stream.ptr, torch_device())
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def prepare(self, shapes: Shapes, profile: int) -> Launch:
        inputs, embeddings = self._buffers.views(shapes)
        arrays = {self._buffers.output: embeddings, self._buffers.input: inputs.items, **inputs.tables}
        with torch.cuda.stream(self._stream):  # DLPack would otherwise make PyTorch's default stream wait for ours
            tensors = [torch.from_dlpack(arrays[spec.name]) for spec in self._specs]
        for spec, tensor in zip(self._specs, tensors, strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, [i for i, axis in enumerate(spec.shape) if isinstance(axis, str)])
        return Launch(inputs, embeddings, partial(self._on_stream, partial(self._run, tensors)))

    def capture(self, shapes: Shapes, profile: int) -> Launch:
        direct = self.prepare(shapes, profile)
        direct.warm_up()  # this thread may have no cuBLAS handle yet
        # Graphs on one stream never overlap, so they share memory. A pool lasts only as long as one of its graphs.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        with CAPTURE_LOCK, torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            direct.launch()
        self._graphs.add(graph)
        return replace(direct, launch=partial(self._on_stream, graph.replay))

    def _on_stream(self, work: Callable[[], None]) -> None:
        with torch.cuda.stream(self._stream):
            work()

    @torch.no_grad()
    def _run(self, tensors: list[torch.Tensor]) -> None:
        # Compiling times kernels, for which it synchronizes the device.
        with CAPTURE_LOCK, torch._dynamo.config.patch(recompile_limit=_COMPILATIONS):
            self._fill(*tensors)
