"""Picks the engine of a bundle that suits this GPU, and loads it."""

import hashlib
from contextlib import suppress
from typing import Any

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Precision
from visionbridge.bundle.writing import write_file
from visionbridge.engines.builder import PORTABLE
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.library import Library, logged_errors, title
from visionbridge.environment import cache_dir
from visionbridge.errors import UnavailableError, VisionBridgeError


def build_command(bundle: Bundle, precision: Precision) -> str:
    return f"visionbridge build {bundle.quoted} --precision {precision}"


def differences(engine: Engine, library: Library, gpu: Gpu) -> list[str]:
    """Why the engine cannot run here. Empty if it can."""
    found = []
    if (engine.library, engine.version) != (library.name, library.version):
        found.append(f"was built with {title(engine.library, engine.version)}, and this is {library}")
    if engine.target not in (gpu.target, PORTABLE):
        found.append(f"was built for {engine.target}, and this {gpu.name} is {gpu.target}")
    return found


def engines_of(bundle: Bundle, precision: Precision) -> list[Engine]:
    """The bundle's engines of this precision. Raises if there are none."""
    if engines := [engine for engine in bundle.manifest.engines if engine.precision == precision]:
        return engines
    raise UnavailableError(f"The bundle has no {precision} engine. Run: {build_command(bundle, precision)}")


def choose_engine(bundle: Bundle, precision: Precision, library: Library, gpu: Gpu) -> Engine:
    engines = engines_of(bundle, precision)
    if suitable := [engine for engine in engines if not differences(engine, library, gpu)]:
        return min(suitable, key=lambda engine: engine.target == PORTABLE)
    causes = [f"The engine {engine.file} {'; it '.join(differences(engine, library, gpu))}." for engine in engines]
    raise UnavailableError(f"{' '.join(causes)} Run: {build_command(bundle, precision)}")


class Context:
    """An execution context, with the config that must outlive it."""

    def __init__(self, context: Any, config: Any) -> None:
        self.trt, self._config = context, config

    def __del__(self) -> None:
        del self.trt


class LoadedEngine:
    """An engine on the current GPU."""

    def __init__(self, record: Engine, plan: bytes | memoryview, library: Library, gpu: Gpu, remedy: str) -> None:
        from polygraphy.backend.trt import get_trt_logger

        self.record, self.library = record, library
        self._refusal = f"{library} cannot run the engine {record.file} on this {gpu.name}"
        self._remedy = remedy
        self._runtime = library.trt.Runtime(get_trt_logger())
        with logged_errors() as errors:
            self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise UnavailableError(f"{self._refusal}: {errors} {remedy}")

        # TensorRT-RTX compiles its kernels here rather than in the build, so they are kept between processes.
        self._kernels: Any = None
        self._kernels_file = cache_dir() / "tensorrt" / f"kernels-{_digest(record.file, str(library), gpu.name)}"
        if library.is_rtx:
            self._owner = self.engine.create_runtime_config()
            self._kernels = self._owner.create_runtime_cache()
            with suppress(OSError):
                if not self._kernels.deserialize(self._kernels_file.read_bytes()):
                    self._kernels.reset()

    def create_context(self, one_shape: bool) -> Context:
        """A context whose working memory the caller provides.

        With `one_shape`, kernels are specialised at once, so that a CUDA graph does not capture the general ones.
        """
        trt, config = self.library.trt, self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        with logged_errors() as errors:
            if self._kernels is not None:
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = (
                    strategies.EAGER if one_shape else strategies.LAZY
                )
                if not config.set_runtime_cache(self._kernels):
                    raise UnavailableError(f"{self._refusal}: {errors}")
            context = self.engine.create_execution_context(config)
        if context is None:
            raise UnavailableError(f"{self._refusal}: {errors} {self._remedy}")
        return Context(context, config)

    def save_kernels(self) -> None:
        if self._kernels is not None and (data := self._kernels.serialize()) is not None:
            with suppress(VisionBridgeError):  # without the file, they are compiled again
                write_file(self._kernels_file, memoryview(data))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
