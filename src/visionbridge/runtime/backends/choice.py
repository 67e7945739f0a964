"""Turns the names of a backend and a precision into a loaded tower."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from visionbridge.bundle.copies import read_checked
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Precision, parse_precision
from visionbridge.engines.gpu import find_gpu, has_driver, require_driver, require_gpu
from visionbridge.engines.library import find_library, require_installed
from visionbridge.engines.loading import choose_engine, engines_of
from visionbridge.environment import choose_threads
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend, require_cuda_provider
from visionbridge.runtime.proving import prove

PRECISIONS_BY_BACKEND: dict[str, tuple[Precision, ...]] = {
    "tensorrt": ("fp32", "fp16", "bf16", "int8", "fp8"),
    "cuda": ("fp32", "fp16"),
    "cpu": ("fp32", "int8"),
}
"""What each backend really computes in, fastest backend first."""


def check_backend(name: str) -> None:
    if name not in ("auto", *PRECISIONS_BY_BACKEND):
        raise VisionBridgeError(f"Unknown backend {name!r}. Choose from: auto, {', '.join(PRECISIONS_BY_BACKEND)}.")


def can_use_gpu() -> bool:
    """Whether there is a GPU, and a backend for it. CUDA is started only if there is such a backend."""
    for require_backend in (require_installed, require_cuda_provider) if has_driver() else ():
        with suppress(UnavailableError):
            require_backend()
            return find_gpu() is not None
    return False


def open_backend(
    bundle: Bundle,
    backend: str = "auto",
    precision: str = "auto",
    device: int = 0,
    gpu_jpeg: bool = True,
    threads: int | None = None,
) -> Backend:
    check_backend(backend)
    wanted = None if precision == "auto" else parse_precision(precision)
    if wanted is not None:
        bundle.variant(wanted)
    open_named = partial(_open, bundle, wanted, device, gpu_jpeg, choose_threads(threads))
    if backend != "auto":
        opened = open_named(backend)
    elif device == 0 and not has_driver():
        opened = open_named("cpu")
    else:
        if device:
            require_gpu(device)  # a GPU that is named must be there
        opened = _fastest(open_named)
    log.info("Backend %s, %s: %s", opened.name, opened.precision, opened.description)
    return opened


def _fastest(open_named: Callable[[str], Backend]) -> Backend:
    """Only what this machine lacks is passed over. A damaged bundle or a failed probe is an error."""
    *faster, last = PRECISIONS_BY_BACKEND
    for name in faster:
        try:
            return open_named(name)
        except UnavailableError as error:
            log.warning("Not using the %s backend. %s", name, error)
    return open_named(last)


def _open(bundle: Bundle, precision: Precision | None, device: int, gpu_jpeg: bool, threads: int, name: str) -> Backend:
    """CUDA is started last, so that a process which ends up on the CPU can still fork children that use it."""
    if name != "cpu":
        require_driver()
    if precision is None:
        precision = "fp16" if name != "cpu" and "fp16" in bundle.manifest.variants else "fp32"
    if precision not in PRECISIONS_BY_BACKEND[name]:
        able = " or ".join(other for other, precisions in PRECISIONS_BY_BACKEND.items() if precision in precisions)
        raise UnavailableError(
            f"The {name} backend cannot compute in {precision}. Use precision fp32, or the {able} backend on a GPU."
        )
    if name == "tensorrt":
        require_installed()
        engines_of(bundle, precision)
        gpu = require_gpu(device)
        engine = choose_engine(bundle, precision, find_library(), gpu)
        from visionbridge.runtime.backends.tensorrt import start_engine  # it needs CuPy, now known to be installed

        return start_engine(bundle, engine, read_checked(bundle, engine.file), gpu, gpu_jpeg, threads)
    if name == "cuda":
        require_cuda_provider()
    backend = OnnxRuntimeBackend.open(bundle, precision, require_gpu(device) if name == "cuda" else None, threads)
    if name == "cuda" or precision != "fp32":  # integer kernels differ from one processor to the next
        prove(bundle, backend)
    return backend
