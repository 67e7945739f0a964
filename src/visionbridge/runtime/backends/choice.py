"""Turns the names of a backend and a precision into a loaded tower."""

from contextlib import suppress
from functools import partial
from itertools import takewhile

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Precision, parse_precision
from visionbridge.engines.gpu import find_gpu, has_driver, require_driver, require_gpu
from visionbridge.environment import choose_threads
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime.backends.base import Backend, LoadSettings
from visionbridge.runtime.backends.table import BACKENDS, BackendName, PrecisionName

_LAST_RESORT: BackendName = "cpu"


def parse_backend(name: str) -> BackendName:
    if name == "auto":
        return "auto"
    for known in BACKENDS:
        if name == known:
            return known
    raise VisionBridgeError(f"Unknown backend {name!r}. Choose from: auto, {', '.join(BACKENDS)}.")


def parse_choice(backend: str, precision: str) -> tuple[BackendName, PrecisionName]:
    """For names that come from a command line or a config file."""
    return parse_backend(backend), "auto" if precision == "auto" else parse_precision(precision)


def can_use_gpu() -> bool:
    """Whether there is a GPU, and a backend for it. CUDA is started only if there is such a backend."""
    for info in BACKENDS.values():
        if info.needs_nvidia and has_driver():
            with suppress(UnavailableError):
                info.require()
                return find_gpu() is not None
    return False


def wanted_precision(bundle: Bundle, backend: str, precision: str) -> Precision | None:
    """None for `auto`. It raises if the backend needs a variant that the bundle lacks."""
    name, wanted = parse_backend(backend), None if precision == "auto" else parse_precision(precision)
    if wanted is not None and (name == "auto" or wanted not in BACKENDS[name].from_fp32):
        bundle.variant(wanted)
    return wanted


def open_backend(
    bundle: Bundle,
    backend: str = "auto",
    precision: str = "auto",
    device: int = 0,
    gpu_jpeg: bool = True,
    threads: int | None = None,
) -> Backend:
    """The arguments are those of `Encoder.load`."""
    name, wanted = parse_backend(backend), wanted_precision(bundle, backend, precision)
    load = partial(_load, bundle, wanted, device, gpu_jpeg, choose_threads(threads))
    if name == "auto" and device:
        require_gpu(device)  # a GPU that is named must be there

    opened = None
    for candidate in _tried_first() if name == "auto" else ():
        try:
            opened = load(candidate)
            break
        except UnavailableError as error:  # a damaged bundle or a failed probe is not passed over
            log.warning("Not using the %s backend. %s", candidate, error)
    opened = opened or load(_LAST_RESORT if name == "auto" else name)
    log.info("Backend %s, %s: %s", opened.name, opened.precision, opened.description)
    return opened


def _tried_first() -> list[BackendName]:
    """A machine with no NVIDIA driver is not warned about the backends that need one."""
    faster = takewhile(lambda name: name != _LAST_RESORT, BACKENDS)
    return [name for name in faster if not BACKENDS[name].needs_nvidia or has_driver()]


def _load(
    bundle: Bundle, precision: Precision | None, device: int, gpu_jpeg: bool, threads: int, name: BackendName
) -> Backend:
    """CUDA is started last, so that a process which ends up on the CPU can still fork children that use it."""
    info = BACKENDS[name]
    if info.needs_nvidia:
        require_driver()
    precision = precision or (info.preferred if info.preferred in bundle.manifest.variants else "fp32")
    if precision not in info.precisions:
        able = {other: entry for other, entry in BACKENDS.items() if precision in entry.precisions}
        where = " on a GPU" * all(entry.needs_nvidia for entry in able.values())
        raise UnavailableError(
            f"The {name} backend cannot compute in {precision}. Use precision fp32, or the {' or '.join(able)} "
            f"backend{where}."
        )
    info.require()
    return info.load(LoadSettings(bundle, precision, device, gpu_jpeg, threads))
