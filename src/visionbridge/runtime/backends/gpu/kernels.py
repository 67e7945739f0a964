"""The two GPU kernels. CuPy compiles these functions, and every array in them is flat."""

import warnings
from collections.abc import Callable
from typing import Any

import cupy
from cupyx import jit

from visionbridge.errors import BackendError

_THREADS = 256
_LARGEST_INDEX = 2**31 - 1 - _THREADS  # they count in int32, which is faster


def resample(
    source: Any, target: Any, table: Any, taps: int, bits: int, length: int, kept: int, inner: int, total: int
) -> None:
    """One thread for each RGB pixel: `[outer, length, inner, 3]` to `[outer, kept, inner, 3]`."""
    index = cupy.int32(jit.grid(1))
    if index < total:
        line = index // inner
        position = line % kept
        at = ((line // kept * length + table[position]) * inner + index % inner) * 3
        red = 1 << (bits - 1)
        green = red
        blue = red
        for tap in range(taps):
            weight = table[(tap + 1) * kept + position]
            red += weight * source[at]
            green += weight * source[at + 1]
            blue += weight * source[at + 2]
            at += inner * 3
        target[index * 3] = cupy.uint8(min(max(red >> bits, 0), 255))
        target[index * 3 + 1] = cupy.uint8(min(max(green >> bits, 0), 255))
        target[index * 3 + 2] = cupy.uint8(min(max(blue >> bits, 0), 255))


def copy_finite(source: Any, target: Any, alarm: Any, total: int) -> None:
    """Copy, and set `alarm[0]` if a value is NaN or infinite."""
    index = cupy.int32(jit.grid(1))
    if index < total:
        value = source[index]
        target[index] = value
        if not cupy.isfinite(value):
            alarm[0] = 1


def _launcher(function: Callable[..., None]) -> Callable[..., None]:
    """Runs `function` on the current stream, with as many threads as its last argument says."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        kernel = jit.rawkernel()(function)

    def launch(*arguments: Any) -> None:
        if any(getattr(value, "size", value) > _LARGEST_INDEX for value in arguments):
            raise BackendError(f"The kernel {function.__name__} takes arrays of up to {_LARGEST_INDEX} values.")
        typed = tuple(cupy.int32(value) if isinstance(value, int) else value for value in arguments)
        kernel((-(-arguments[-1] // _THREADS),), (_THREADS,), typed)

    return launch


launch_resample = _launcher(resample)
launch_copy_finite = _launcher(copy_finite)
