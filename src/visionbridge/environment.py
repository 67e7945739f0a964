"""What the installation and the machine offer: extras, cores and a cache folder."""

import math
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path

from visionbridge.errors import UnavailableError, VisionBridgeError

THREADS_VARIABLE = "VISIONBRIDGE_THREADS"
_MOST_THREADS = 4096
_MODULES = {
    "cpu": ["onnxruntime"],
    "gpu": ["onnxruntime"],
    "export": ["torch", "torchvision", "transformers", "onnx", "onnx_ir", "onnxscript"],
    "heic": ["pillow_heif"],
    "video": ["av"],
    "pdf": ["pypdfium2"],
    "client": ["httpx"],
    "timm": ["timm"],
    "openvino": ["openvino"],
    "llama": ["llama_cpp"],
    "align": ["accelerate", "bs4"],
    "serve": ["fastapi", "uvicorn", "python_multipart", "prometheus_client", "httpx"],
    "ray": ["ray"],
    "device": ["polygraphy", "cupy", "onnx_ir"],
}


def install_line(*extras: str) -> str:
    return f"pip install 'visionbridge[{','.join(extras)}]'"


def missing(*extras: str) -> list[str]:
    """The modules of these extras that are not installed."""
    return [module for extra in extras for module in _MODULES[extra] if find_spec(module) is None]


def require(purpose: str, *extras: str) -> None:
    """Raise with the install line unless every one of the extras is installed."""
    if lacking := [extra for extra in extras if missing(extra)]:
        raise UnavailableError(f"{purpose} needs {', '.join(missing(*lacking))}. Run: {install_line(*lacking)}")


def cores() -> int:
    """The threads to use by default: `VISIONBRIDGE_THREADS`, or the cores that this process may really use."""
    if chosen := os.environ.get(THREADS_VARIABLE):
        return _whole(int(chosen) if chosen.isdecimal() else chosen, THREADS_VARIABLE)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


def choose_threads(threads: int | None) -> int:
    return cores() if threads is None else _whole(threads, "threads")


def _whole(threads: object, name: str) -> int:
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= _MOST_THREADS:
        raise VisionBridgeError(f"{name} must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}.")
    return int(threads)


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that a container allows: the least of its control group's and of those above that."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # version 2, or version 1's for the CPU
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                group = Path(name.lstrip("/"))
                for folder in group, *group.parents:
                    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                        texts = [(root / "sys/fs/cgroup" / controllers / folder / file).read_text() for file in files]
                        quota, period = map(int, " ".join(texts).split())
                        quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def available_memory() -> float:
    """The bytes that Linux could give without swapping. Infinite on other systems."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return math.inf


def cache_dir() -> Path:
    """Where things that are safe to delete are kept. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("VISIONBRIDGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "visionbridge"
