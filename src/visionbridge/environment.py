"""What the installation and the machine offer: extras, cores and a cache folder."""

import os
from importlib.util import find_spec
from pathlib import Path

from visionbridge.errors import UnavailableError

_MODULES = {
    "cpu": ["onnxruntime"],
    "gpu": ["onnxruntime"],
    "export": ["torch", "torchvision", "transformers", "onnx", "onnx_ir", "onnxscript"],
    "heic": ["pillow_heif"],
    "client": ["httpx"],
    "timm": ["timm"],
    "align": ["accelerate", "charset_normalizer"],
    "serve": ["fastapi", "uvicorn", "python_multipart", "prometheus_client"],
    "ray": ["ray"],
    "device": ["polygraphy", "cupy", "simplejpeg", "onnx_ir"],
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
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_dir() -> Path:
    """Where things that are safe to delete are kept. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("VISIONBRIDGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "visionbridge"
