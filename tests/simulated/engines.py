"""TensorRT's runtime. The real builder makes each plan, and what it was given is appended for ONNX Runtime to run."""

import json
import weakref
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from simulated.memory import Memory
from simulated.streams import enqueue, stream_at
from simulated.timeline import DEVICE
from visionbridge.engines.library import find_library, logged_errors
from visionbridge.export.graphs.fused_attention import fuse_attention
from visionbridge.export.graphs.widening import widen
from visionbridge.runtime.backends.onnx_runtime import open_session

_MARK = b"\0what the simulated device runs\0"
_ALIGNMENT = 256


def stand_in_for_tensorrt(patch):
    trt = find_library().trt
    parse, add_profile = trt.OnnxParser.parse, trt.IBuilderConfig.add_optimization_profile
    build, given = trt.Builder.build_serialized_network, SimpleNamespace(profiles=[])

    def noting_graph(parser, graph, path):
        given.graph, given.path = graph, path
        return parse(parser, graph, path)

    def noting_profile(config, profile):
        given.profiles.append(profile)
        return add_profile(config, profile)

    def appending(builder, network, config):
        profiles, given.profiles = given.profiles, []
        with logged_errors() as messages:
            if (plan := build(builder, network, config)) is None:
                return None
        names = [network.get_input(index).name for index in range(network.num_inputs)]
        bounds = [{name: list(map(tuple, profile.get_shape(name))) for name in names} for profile in profiles]
        header = json.dumps({"profiles": bounds, "memory": max(messages.memory)}).encode()
        return _MARK.join([bytes(plan), header, _runnable(given.graph, given.path)])

    patch.setattr(trt.OnnxParser, "parse", noting_graph)
    patch.setattr(trt.IBuilderConfig, "add_optimization_profile", noting_profile)
    patch.setattr(trt.Builder, "build_serialized_network", appending)
    patch.setattr(trt, "Runtime", Runtime)
    targets = trt.ComputeCapability.__members__
    patch.setattr(
        trt, "ComputeCapability", SimpleNamespace(**targets | {"CURRENT": targets["SM89"]}, __members__=targets)
    )


def _runnable(graph, path):
    """With its weights inside, and with the rounding and overflow of its precision."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(graph))
    ir.external_data.set_base_dir(model.graph, Path(path).parent)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model = ir.external_data.load_to_model(fuse_attention(widen(model, keep_rounding=True)))
    return ir.to_proto(model).SerializeToString()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        parts = bytes(serialized_engine).split(_MARK)
        if len(parts) == 3:
            return ICudaEngine(self._refuse, *parts)
        self._refuse("The plan was not built on the simulated device.")
        return None

    def _refuse(self, cause):
        self._logger.log(self._logger.Severity.ERROR, cause)
        return False


_session = lru_cache(maxsize=2)(open_session)


class ICudaEngine:
    def __init__(self, refuse, plan, header, graph):
        described = json.loads(header)
        self.device_memory_size_v2, self._profiles = described["memory"], described["profiles"]
        self._refuse, self._weights, self._session = refuse, Memory(len(plan)), _session(graph)
        (self._output,), self._inputs = self._session.get_outputs(), self._session.get_inputs()

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        return IExecutionContext(self, runtime_config)


class IRuntimeCache:
    def deserialize(self, blob):
        return blob == b"kernels"

    def reset(self):
        return True

    def serialize(self):
        return b"kernels"


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy.name == "USER_MANAGED"

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._config, self._profile = engine, weakref.ref(config), 0
        self._shapes, self._addresses, self._workspace, self._last_run = {}, {}, None, None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = profile_index, {}
        return profile_index < len(self._engine._profiles) or self._engine._refuse("There is no such profile.")

    def set_device_memory(self, memory, size):
        assert memory % _ALIGNMENT == 0 and size >= self._engine.device_memory_size_v2
        self._workspace = memory, size

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine._profiles[self._profile][name]
        if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
            return self._engine._refuse(f"{name} has the shape {shape}, which is outside profile {self._profile}.")
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        """By the graph's own symbolic axes, such as `3*tokens`."""
        assert name == self._engine._output.name
        return tuple(eval(str(axis), self._axes()) for axis in self._engine._output.shape)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % _ALIGNMENT == 0 or self._engine._refuse(f"The address of {name} is not aligned.")

    def is_stream_capturable(self, stream_handle):
        return True

    def execute_async_v3(self, stream_handle):
        queue, state, context = stream_at(stream_handle).queue, self._state(), weakref.ref(self)
        if queue.captured is not None and self._last_run != state:
            DEVICE.report("a graph captures a context's first run at its shape")
        self._last_run = state

        def work(queue):
            if (alive := context()) is None or alive._config() is None:
                DEVICE.report("a context runs after it, or its config, was destroyed")
            elif alive._state() != state:
                DEVICE.report("a stale graph is launched: its context has had another shape or address since")
            else:
                alive._compute(queue)

        enqueue(queue, work)
        return True

    def _state(self):
        return self._profile, dict(self._shapes), dict(self._addresses), self._workspace

    def _axes(self):
        axes = {}
        for spec in self._engine._inputs:
            for axis, length in zip(spec.shape, self._shapes[spec.name], strict=True):
                assert not isinstance(axis, str) or axes.setdefault(axis, length) == length, f"{axis} has two lengths"
        return axes

    def _compute(self, queue):
        def bound(spec, shape):
            dtype = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}[spec.type]
            return DEVICE.view(self._addresses[spec.name], shape, dtype)

        engine = self._engine
        inputs = {spec.name: bound(spec, self._shapes[spec.name]) for spec in engine._inputs}
        output = bound(engine._output, self.get_tensor_shape(engine._output.name))
        DEVICE.touch(queue, inputs.values(), [output, DEVICE.view(*self._workspace, np.uint8)])
        (result,) = engine._session.run(None, inputs)
        assert result.shape == output.shape
        output[...] = result
