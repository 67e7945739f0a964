"""Finds the engine for the `tensorrt` backend. Unlike the rest of this package, it can be imported without CuPy."""

from visionbridge.bundle.copies import read_checked
from visionbridge.engines.gpu import require_gpu
from visionbridge.engines.library import find_library, require_installed
from visionbridge.engines.loading import choose_engine, engines_of
from visionbridge.runtime.backends.base import Backend, LoadSettings

__all__ = ["load", "require_installed"]


def load(settings: LoadSettings) -> Backend:
    bundle = settings.bundle
    engines_of(bundle, settings.precision)  # raises if there is none, before CUDA has been started
    gpu = require_gpu(settings.device)
    engine = choose_engine(bundle, settings.precision, find_library(), gpu)
    from visionbridge.runtime.backends.gpu.tensorrt import start_engine

    return start_engine(bundle, engine, read_checked(bundle, engine.file), gpu, settings.gpu_jpeg, settings.threads)
