"""Which GPU this is. It asks the driver itself, since ONNX Runtime and TensorRT both misreport a missing one.

Asking about a GPU starts CUDA, after which a forked child cannot start it. So `require_gpu` and `find_gpu` come after
every check that needs no GPU. The other functions start nothing.
"""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from visionbridge.errors import UnavailableError

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    target: str
    """The compute capability, such as `sm90`."""


def require_driver() -> ctypes.CDLL:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise UnavailableError("No GPU was found: CUDA_VISIBLE_DEVICES hides them all. Use the cpu backend.")
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise UnavailableError("No GPU was found: there is no NVIDIA driver. Use the cpu backend.") from error


def has_driver() -> bool:
    with suppress(UnavailableError):
        require_driver()
        return True
    return False


def cuda_extra(extra: str) -> str:
    """The form of an extra that suits this machine's driver."""
    version = ctypes.c_int()
    with suppress(UnavailableError, AttributeError):
        require_driver().cuDriverGetVersion(ctypes.byref(version))
    return f"{extra}-cu12" if version.value // 1000 == 12 else extra


def require_gpu(index: int = 0) -> Gpu:
    driver = require_driver()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise UnavailableError(f"No GPU was found: the NVIDIA driver gave error {status}. Use the cpu backend.")
    if not 0 <= index < count.value:
        raise UnavailableError(f"There is no GPU {index}: this machine has {count.value}, numbered from 0.")
    name = ctypes.create_string_buffer(256)
    if status := (
        driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    ):
        raise UnavailableError(f"GPU {index} cannot be used: the NVIDIA driver gave error {status}.")
    return Gpu(index, name.value.decode(), f"sm{major.value}{minor.value}")


def find_gpu(index: int = 0) -> Gpu | None:
    try:
        return require_gpu(index)
    except UnavailableError:
        return None
