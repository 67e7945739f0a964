"""The `tensorrt` backend."""

import math
from functools import partial
from typing import Any

import cupy
import numpy as np

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Manifest
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.library import find_library, logged_errors
from visionbridge.engines.loading import LoadedEngine, build_command
from visionbridge.engines.profiles import find_profile
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.device.backend import DeviceBackend
from visionbridge.runtime.device.graphs import RecurringShapes
from visionbridge.runtime.device.lane import Pass
from visionbridge.runtime.device.memory import CAPTURE_LOCK, allocate
from visionbridge.runtime.device.selection import using


def start_engine(bundle: Bundle, record: Engine, plan: bytes | memoryview, gpu: Gpu, gpu_jpeg: bool) -> DeviceBackend:
    """Load an engine, and run its probes."""
    library, rebuild = find_library(), build_command(bundle, record.precision)
    with using(gpu):
        engine = LoadedEngine(record, plan, library, gpu, f"Run: {rebuild}")
        runner = partial(EngineRunner, engine, bundle.manifest, rebuild)
        backend = DeviceBackend("tensorrt", record.precision, str(library), gpu, runner, partial(_max_batch, record))
        backend.start(bundle, gpu_jpeg)
        engine.save_kernels()
    return backend


def _max_batch(record: Engine, item: tuple[int, ...]) -> int:
    index = find_profile(record.profiles, item)
    return 0 if index is None else record.profiles[index].largest[0]


class EngineRunner:
    """Execution contexts that take turns on one stream, and so share their working memory and their buffers."""

    def __init__(self, loaded: LoadedEngine, manifest: Manifest, rebuild: str, stream: Any) -> None:
        self._loaded, self._stream, self._rebuild = loaded, stream, rebuild
        self._input, self._output = manifest.inputs[0], manifest.output
        profiles = loaded.record.profiles
        self._workspace = allocate(loaded.engine.device_memory_size_v2)
        # At their largest from the start, since a graph fixes their addresses.
        self._inputs = allocate(max(math.prod(p.largest) for p in profiles) * np.dtype(self._input.dtype).itemsize)
        self._contexts: list[tuple[Any, Any]] = []
        self._general = [self._context(index, one_shape=False) for index in range(len(profiles))]
        shapes = [self._shaped(context, p.largest) for context, p in zip(self._general, profiles, strict=True)]
        self._rows = allocate(max(map(math.prod, shapes)) * 4)
        self.prepare = RecurringShapes(self._general_pass, self._captured_pass)

    def batch_limit(self, item: tuple[int, ...]) -> int:
        if limit := _max_batch(self._loaded.record, item):
            return limit
        most = max(profile.largest[1] for profile in self._loaded.record.profiles)
        raise VisionBridgeError(
            f"The engine takes up to {most} tokens, and this input has {item[0]}. "
            f"Run: {self._rebuild} --max-tokens {item[0]}"
        )

    def _general_pass(self, shape: tuple[int, ...]) -> Pass:
        return self._bound(self._general[self._profile(shape)], shape)

    def _captured_pass(self, shape: tuple[int, ...]) -> Pass:
        # A graph is valid only while its context keeps the shape, so each has a context of its own.
        context = self._context(self._profile(shape), one_shape=True)
        direct = self._bound(context, shape)
        direct.launch()  # the first run at a shape does work that cannot be captured
        self._stream.synchronize()
        self._loaded.save_kernels()
        if self._loaded.library.is_rtx and not context.is_stream_capturable(self._stream.ptr):
            return direct
        with CAPTURE_LOCK:
            self._stream.begin_capture()
            try:
                direct.launch()
            finally:
                graph = self._stream.end_capture()
        return Pass(direct.inputs, direct.rows, partial(graph.launch, self._stream))

    def _profile(self, shape: tuple[int, ...]) -> int:
        index = find_profile(self._loaded.record.profiles, shape[1:])
        assert index is not None
        return index

    def _context(self, profile: int, one_shape: bool) -> Any:
        self._contexts.append(self._loaded.create_context(one_shape))
        context = self._contexts[-1][0]
        if profile:
            self._call(context.set_optimization_profile_async, profile, self._stream.ptr)
        context.set_device_memory(self._workspace.ptr, self._workspace.mem.size)
        return context

    def _shaped(self, context: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give the context an input shape, and return the shape of its rows."""
        self._call(context.set_input_shape, self._input.name, shape)
        rows = tuple(context.get_tensor_shape(self._output.name))
        if len(rows) != 3 or min(rows) < 1:
            raise VisionBridgeError(f"{self._loaded.library} gives rows of shape {rows} for an input of {shape}.")
        return rows

    def _bound(self, context: Any, shape: tuple[int, ...]) -> Pass:
        rows = cupy.ndarray(self._shaped(context, shape), np.float32, self._rows)
        self._call(context.set_tensor_address, self._input.name, self._inputs.ptr)
        self._call(context.set_tensor_address, self._output.name, self._rows.ptr)
        launch = partial(self._call, context.execute_async_v3, self._stream.ptr)
        return Pass(cupy.ndarray(shape, self._input.dtype, self._inputs), rows, launch)

    def _call(self, method: Any, *arguments: Any) -> None:
        """TensorRT reports a failure by returning False."""
        with logged_errors() as errors:
            if not method(*arguments):
                raise VisionBridgeError(f"{self._loaded.library} failed in {method.__name__}{arguments}: {errors}")
