"""The `tensorrt` backend."""

from functools import partial
from typing import Any

from visionbridge.bundle.batches import Shapes
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Manifest
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.library import find_library, logged_errors
from visionbridge.engines.loading import Context, LoadedEngine, build_command
from visionbridge.errors import BackendError
from visionbridge.runtime.backends.gpu.backend import GpuBackend
from visionbridge.runtime.backends.gpu.graphs import Launch
from visionbridge.runtime.backends.gpu.memory import CAPTURE_LOCK, TowerBuffers, allocate
from visionbridge.runtime.backends.gpu.selection import using
from visionbridge.runtime.backends.gpu.session import TowerSpec


def start_engine(
    bundle: Bundle, record: Engine, plan: bytes | memoryview, gpu: Gpu, gpu_jpeg: bool, threads: int
) -> GpuBackend:
    """Load an engine, and run its probes."""
    library, rebuild = find_library(), build_command(bundle, record.precision)
    with using(gpu):
        engine = LoadedEngine(record, plan, library, gpu, f"Run: {rebuild}")
        runner = partial(EngineRunner, engine, bundle.manifest)
        tower = TowerSpec(record.precision, dict(enumerate(record.profiles)), runner, rebuild)
        backend = GpuBackend("tensorrt", str(library), gpu, tower, threads).start(bundle, gpu_jpeg)
        engine.save_kernels()
    return backend


class EngineRunner:
    """Execution contexts that take turns on one stream, and so share their working memory and their buffers."""

    def __init__(self, loaded: LoadedEngine, manifest: Manifest, stream: Any) -> None:
        self._loaded, self._stream = loaded, stream
        self._workspace = allocate(loaded.engine.device_memory_size_v2)
        self._buffers = TowerBuffers(manifest, loaded.record.profiles)
        self._general = [self._context(index, one_shape=False) for index in range(len(loaded.record.profiles))]

    def prepare(self, shapes: Shapes, profile: int) -> Launch:
        return self._shaped(self._general[profile], shapes)

    def capture(self, shapes: Shapes, profile: int) -> Launch:
        # A graph is valid only while its context keeps the shape, so each has a context of its own.
        context = self._context(profile, one_shape=True)
        direct = self._shaped(context, shapes)
        direct.warm_up()  # the first run at a shape does work that cannot be captured
        self._stream.synchronize()
        self._loaded.save_kernels()
        if self._loaded.library.is_rtx and not context.trt.is_stream_capturable(self._stream.ptr):
            return direct
        with CAPTURE_LOCK:
            self._stream.begin_capture()
            try:
                direct.launch()
            finally:
                graph = self._stream.end_capture()
        return Launch(direct.inputs, direct.embeddings, partial(graph.launch, self._stream), context)

    def _context(self, profile: int, one_shape: bool) -> Context:
        context = self._loaded.create_context(one_shape)
        if profile:
            self._call(context.trt.set_optimization_profile_async, profile, self._stream.ptr)
        context.trt.set_device_memory(self._workspace.ptr, self._workspace.mem.size)
        for name, memory in self._buffers.memory.items():
            self._call(context.trt.set_tensor_address, name, memory.ptr)
        return context

    def _shaped(self, context: Context, shapes: Shapes) -> Launch:
        inputs, embeddings = self._buffers.views(shapes)
        for name, shape in (self._buffers.input, shapes.items), *shapes.tables:
            self._call(context.trt.set_input_shape, name, shape)
        if (found := tuple(context.trt.get_tensor_shape(self._buffers.output))) != embeddings.shape:
            raise BackendError(f"{self._loaded.library} gives embeddings of shape {found}, and not {embeddings.shape}.")
        return Launch(inputs, embeddings, partial(self._call, context.trt.execute_async_v3, self._stream.ptr), context)

    def _call(self, method: Any, *arguments: Any) -> None:
        """TensorRT reports a failure by returning False."""
        with logged_errors() as errors:
            if not method(*arguments):
                raise BackendError(f"{self._loaded.library} failed in {method.__name__}{arguments}: {errors}")
