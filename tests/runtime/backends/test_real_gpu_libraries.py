"""What the real CuPy, NVRTC and TensorRT can show with no GPU. In this process, CuPy may be the simulated one."""

import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import simulated
from simulated import engines

from visionbridge.engines.library import find_library

# CuPy has no public way to get a kernel's source without launching it.
COMPILE = """
import sys, cupy, numpy as np
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from cupyx.jit import _compile, _cuda_types as types
from visionbridge.runtime.backends.gpu import kernels

def array(dtype):
    return types.CArray(np.dtype(dtype), 1, True, True)

ours = cupy.__path__[0] + "/_core/include"
includes = [f"-I{folder}" for folder in (ours, find_nvidia_header_directory("cudart"))]
includes += [f"-I{ours}/cupy/_cccl/{name}" for name in ("cub", "thrust", "libcudacxx")]
headers = "".join(f"#include <cupy/{name}.cuh>\\n" for name in ("complex", "carray"))
signatures = {
    kernels.resample: (array("u1"), array("u1"), array("i4"), *[types.int32] * 6),
    kernels.copy_finite: (array("f4"), array("f4"), array("i4"), types.int32),
}
assert len(signatures) == sum(name.startswith("launch_") for name in vars(kernels))
for kernel, signature in signatures.items():
    result = _compile.transpile(kernel, ['extern "C"', "__global__"], "cuda", signature, types.void)
    for target in sys.argv[1:]:
        options = [*result.options, *includes, f"--gpu-architecture={target}", "--device-as-default-execution-space"]
        _, program = nvrtc.nvrtcCreateProgram((headers + result.code).encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        nvrtc.nvrtcGetProgramLog(program, log := b" " * nvrtc.nvrtcGetProgramLogSize(program)[1])
        assert not status, log.decode()
        print(nvrtc.nvrtcGetCUBINSize(program)[1])
"""
LOOK_UP = """
import functools, json, sys, cupy, cupyx, cupyx.jit
for path in json.load(sys.stdin):
    first, *rest = path.split(".")
    functools.reduce(getattr, rest, sys.modules[first])
"""
OURS_ALONE = {"mark", "take_back"}


def test_the_kernels_compile_for_ampere_hopper_and_blackwell():
    sizes = subprocess.check_output([sys.executable, "-c", COMPILE, "sm_80", "sm_90", "sm_120"]).split()
    assert len(sizes) == 6 and min(map(int, sizes)) > 1000


def public_names(path, value):
    yield path
    if isinstance(value, dict | SimpleNamespace) or (inspect.isclass(value) and "simulated" in value.__module__):
        for name, inner in (value if isinstance(value, dict) else vars(value)).items():
            if not name.startswith("_") and name not in OURS_ALONE:
                yield from public_names(f"{path}.{name}", inner)


def test_the_simulated_device_offers_nothing_that_the_real_libraries_lack():
    names = [name for module, contents in simulated.modules().items() for name in public_names(module, contents)]
    assert "cupy.cuda.Stream.begin_capture" in names
    subprocess.run([sys.executable, "-c", LOOK_UP], input=json.dumps(names), text=True, check=True)
    trt = find_library().trt
    for ours in (
        engines.Runtime,
        engines.ICudaEngine,
        engines.IExecutionContext,
        engines.IRuntimeConfig,
        engines.IRuntimeCache,
    ):
        assert {name for name in vars(ours) if not name.startswith("_")} <= set(dir(getattr(trt, ours.__name__)))
