"""The `tensorrt` backend."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import cupy
import numpy as np

from visionbridge.bundle.batches import Batch, Shape, Shapes
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Manifest, Profile
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.library import find_library, logged_errors
from visionbridge.engines.loading import LoadedEngine, build_command
from visionbridge.engines.profiles import batch_limit, batch_of, find_profile, largest_shapes
from visionbridge.errors import BackendError
from visionbridge.runtime.device.backend import DeviceBackend
from visionbridge.runtime.device.graphs import RecurringShapes
from visionbridge.runtime.device.lane import Pass
from visionbridge.runtime.device.memory import CAPTURE_LOCK, allocate
from visionbridge.runtime.device.selection import using
from visionbridge.runtime.proving import prove


def start_engine(bundle: Bundle, record: Engine, plan: bytes | memoryview, gpu: Gpu, gpu_jpeg: bool) -> DeviceBackend:
    """Load an engine, and run its probes."""
    library, rebuild = find_library(), build_command(bundle, record.precision)
    with using(gpu):
        engine = LoadedEngine(record, plan, library, gpu, f"Run: {rebuild}")

        def backend_of(profiles: Mapping[int, Profile]) -> DeviceBackend:
            runner = partial(EngineRunner, engine, bundle.manifest, profiles, rebuild)
            return DeviceBackend("tensorrt", record.precision, str(library), gpu, runner, partial(batch_of, profiles))

        # Each profile has kernels of its own, and the probes are small enough that they would all take the first.
        for index, profile in list(enumerate(record.profiles))[1:]:
            prove(bundle, backend_of({index: profile}))
        backend = backend_of(dict(enumerate(record.profiles))).start(bundle, gpu_jpeg)
        engine.save_kernels()
    return backend


class EngineRunner:
    """Execution contexts that take turns on one stream, and so share their working memory and their buffers."""

    def __init__(
        self, loaded: LoadedEngine, manifest: Manifest, profiles: Mapping[int, Profile], rebuild: str, stream: Any
    ) -> None:
        self._loaded, self._profiles, self._stream, self._rebuild = loaded, profiles, stream, rebuild
        self._input, self._output = manifest.inputs[0], manifest.output
        self._workspace = allocate(loaded.engine.device_memory_size_v2)
        # At their largest from the start, since a graph fixes their addresses.
        self.capacity = max(math.prod(profile.largest) for profile in profiles.values())
        self._buffers = {self._input.name: allocate(self.capacity * np.dtype(self._input.dtype).itemsize)}
        for table in manifest.inputs[1:]:
            values = max(math.prod(profile.tables[table.name].largest) for profile in profiles.values())
            self._buffers[table.name] = allocate(values * 4)
        self._contexts: list[tuple[Any, Any]] = []
        self._general = {index: self._context(index, one_shape=False) for index in profiles}
        shapes = [self._shaped(self._general[index], largest_shapes(profile)) for index, profile in profiles.items()]
        self._buffers[self._output.name] = allocate(max(map(math.prod, shapes)) * 4)
        self.prepare = RecurringShapes(self._general_pass, self._captured_pass)

    def batch_limit(self, item: Shape) -> int:
        return batch_limit(self._profiles, item, f"Run: {self._rebuild} --max-tokens {item[0]}")

    def _general_pass(self, shapes: Shapes) -> Pass:
        return self._bound(self._general[self._profile(shapes)], shapes)

    def _captured_pass(self, shapes: Shapes) -> Pass:
        # A graph is valid only while its context keeps the shape, so each has a context of its own.
        context = self._context(self._profile(shapes), one_shape=True)
        direct = self._bound(context, shapes)
        direct.warm_up()  # the first run at a shape does work that cannot be captured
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

    def _profile(self, shapes: Shapes) -> int:
        index = find_profile(self._profiles, shapes.items[1:])
        assert index is not None
        return index

    def _context(self, profile: int, one_shape: bool) -> Any:
        self._contexts.append(self._loaded.create_context(one_shape))
        context = self._contexts[-1][0]
        if profile:
            self._call(context.set_optimization_profile_async, profile, self._stream.ptr)
        context.set_device_memory(self._workspace.ptr, self._workspace.mem.size)
        return context

    def _shaped(self, context: Any, shapes: Shapes) -> Shape:
        """Give the context its inputs' shapes, and return the shape of its rows."""
        for name, shape in (self._input.name, shapes.items), *shapes.tables:
            self._call(context.set_input_shape, name, shape)
        rows = tuple(context.get_tensor_shape(self._output.name))
        if len(rows) != 3 or min(rows) < 1:
            raise BackendError(f"{self._loaded.library} gives rows of shape {rows} for inputs of {shapes}.")
        return rows

    def _bound(self, context: Any, shapes: Shapes) -> Pass:
        rows = cupy.ndarray(self._shaped(context, shapes), np.float32, self._buffers[self._output.name])
        for name, buffer in self._buffers.items():
            self._call(context.set_tensor_address, name, buffer.ptr)
        items = cupy.ndarray(shapes.items, self._input.dtype, self._buffers[self._input.name])
        tables = {name: cupy.ndarray(shape, np.int32, self._buffers[name]) for name, shape in shapes.tables}
        return Pass(Batch(items, tables), rows, partial(self._call, context.execute_async_v3, self._stream.ptr))

    def _call(self, method: Any, *arguments: Any) -> None:
        """TensorRT reports a failure by returning False."""
        with logged_errors() as errors:
            if not method(*arguments):
                raise BackendError(f"{self._loaded.library} failed in {method.__name__}{arguments}: {errors}")
