"""A simulated GPU, on which `tests/gpu` runs where there is no card.

Host memory stands for the GPU's. The real TensorRT-RTX builds the engines, ONNX Runtime computes from the bound
addresses, the kernels' own source is interpreted, and the real Dynamo traces the tower. Work is done as it is queued,
and every access is checked against the order that real streams would guarantee: see `timeline`.

It proves our logic. It proves nothing about TensorRT, CUDA, Inductor or speed.
"""

import ctypes
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from simulated import arrays, codec, engines, frameworks, kernels, memory, streams
from simulated.timeline import DEVICE

__all__ = ["DEVICE", "NAME", "install", "modules", "plugged_in"]
NAME = "Simulated GPU"


def modules():
    """What stands for each library, with only the names that we use."""
    runtime = SimpleNamespace(
        CUDARuntimeError=streams.CUDARuntimeError, deviceSynchronize=DEVICE.synchronize, memGetInfo=memory.information
    )
    cuda = SimpleNamespace(
        **{name: getattr(streams, name) for name in ("Device", "Event", "Stream")},
        **{name: getattr(memory, name) for name in ("Memory", "MemoryPointer", "MemoryPool", "UnownedMemory")},
        using_allocator=memory.using_allocator,
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=streams.CUDADriverError),
        memory=SimpleNamespace(OutOfMemoryError=memory.OutOfMemoryError),
    )
    return {
        "cupy": {
            **{name: getattr(arrays, name) for name in arrays.__all__},
            **{name: getattr(np, name) for name in ("float32", "int32", "uint8")},
            "cuda": cuda,
            "get_default_pinned_memory_pool": lambda: SimpleNamespace(free_all_blocks=lambda: None),
        },
        "cupyx": {
            "empty_pinned": memory.empty_pinned,
            "zeros_pinned": memory.zeros_pinned,
            "jit": SimpleNamespace(rawkernel=lambda: kernels.Kernel),
        },
    }


def _module(name, contents):
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))
    return module


def install():
    """Take CuPy's place in this process. Like CuPy with no driver, it fails until the device is `plugged_in`."""
    sys.modules.update({name: _module(name, contents) for name, contents in modules().items()})


@contextmanager
def plugged_in():
    from visionbridge.engines import gpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DEVICE, "is_present", True)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        # Only we are shown the driver: PyTorch and TensorRT would expect more of it.
        patch.setattr(gpu, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: _Driver}))
        patch.setitem(sys.modules, "nvidia.nvimgcodec", _module("nvidia.nvimgcodec", codec.CONTENTS))
        engines.stand_in_for_tensorrt(patch)
        frameworks.stand_in_for_torch(patch)
        frameworks.stand_in_for_cuda_provider(patch)
        yield DEVICE


def _answer(pointer, value):
    ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = value
    return 0


_Driver = SimpleNamespace(
    cuInit=lambda flags: 0,
    cuDriverGetVersion=lambda version: _answer(version, 13000),
    cuDeviceGetCount=lambda count: _answer(count, 1),
    cuDeviceGet=_answer,
    cuDeviceGetName=lambda name, size, device: setattr(name, "value", NAME.encode()),
    cuDeviceGetAttribute=lambda value, attribute, device: _answer(value, {75: 8, 76: 9}[attribute]),
)
