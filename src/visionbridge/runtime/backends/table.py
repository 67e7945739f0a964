"""The backends, and all that the rest of the package needs to know of each. A new one is added here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from visionbridge.bundle.manifest import Precision
from visionbridge.runtime.backends import onnx_runtime
from visionbridge.runtime.backends.base import Backend, LoadSettings
from visionbridge.runtime.backends.gpu import loading as tensorrt
from visionbridge.runtime.backends.openvino import backend as openvino
from visionbridge.runtime.backends.openvino import library as openvino_library

BackendName = Literal["auto", "tensorrt", "cuda", "cpu", "openvino"]
PrecisionName = Literal["auto"] | Precision


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    precisions: tuple[Precision, ...]
    """What it really computes in."""
    preferred: Precision = "fp32"
    """What `auto` precision means, if the bundle has that variant. Otherwise it means FP32."""
    from_fp32: tuple[Precision, ...] = ()
    """Those that it makes from the FP32 graph, so that the bundle needs no such variant."""
    needs_nvidia: bool = False
    require: Callable[[], None]
    """Raises `UnavailableError` unless its packages are installed. It must not start CUDA."""
    load: Callable[[LoadSettings], Backend]
    """Loads the tower, and runs any self-check. Raises `UnavailableError` for whatever this machine lacks."""


BACKENDS: dict[BackendName, BackendInfo] = {
    "tensorrt": BackendInfo(
        precisions=("fp32", "fp16", "bf16", "int8", "fp8"),
        preferred="fp16",
        needs_nvidia=True,
        require=tensorrt.require_installed,
        load=tensorrt.load,
    ),
    "cuda": BackendInfo(
        precisions=("fp32", "fp16"),
        preferred="fp16",
        needs_nvidia=True,
        require=onnx_runtime.require_cuda_provider,
        load=onnx_runtime.load_on_cuda,
    ),
    "cpu": BackendInfo(
        precisions=("fp32", "int8"), require=onnx_runtime.require_installed, load=onnx_runtime.load_on_cpu
    ),
    "openvino": BackendInfo(
        precisions=("fp32", "bf16", "fp16", "int8"),
        from_fp32=("bf16", "fp16"),
        require=openvino_library.require_installed,
        load=openvino.load,
    ),
}
"""In the order that `auto` tries them, as far as `cpu`. One that comes after it runs only when it is named."""
