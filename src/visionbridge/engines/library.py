"""Finds TensorRT or TensorRT-RTX, and collects what it logs, since it reports the cause of a failure nowhere else."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal

from visionbridge.engines.gpu import cuda_extra, find_gpu
from visionbridge.environment import install_line, missing
from visionbridge.errors import UnavailableError, summary

_OLDEST_TENSORRT = (10, 13)
# 10.14 reads Attention, but not the other operators of opset 23, and is reported to fail on a graph with two.
_FIRST_WITH_OPSET_23 = (10, 15)


@dataclass(frozen=True)
class Library:
    name: Literal["tensorrt", "tensorrt_rtx"]
    trt: ModuleType

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    @property
    def reads_opset_23(self) -> bool:
        return not self.is_older_than(_FIRST_WITH_OPSET_23)

    def is_older_than(self, release: tuple[int, int]) -> bool:
        """Compare with a release of TensorRT. TensorRT-RTX has its own numbers, and always counts as newer."""
        return not self.is_rtx and tuple(map(int, self.version.split(".")[:2])) < release

    def __str__(self) -> str:
        return title(self.name, self.version)


def title(name: str, version: str) -> str:
    return f"{'TensorRT-RTX' if name == 'tensorrt_rtx' else 'TensorRT'} {version}"


def require_installed() -> None:
    """Raise unless there is a TensorRT, with what it needs. Nothing is imported, and no GPU is looked for."""
    has_tensorrt = find_spec("tensorrt") is not None
    if not has_tensorrt and not find_spec("tensorrt_rtx"):
        full, rtx = (install_line(cuda_extra(extra)) for extra in ("tensorrt", "rtx"))
        raise UnavailableError(f"TensorRT is missing. Run {full} or, to build with no GPU, {rtx}")
    if lacking := missing("device"):
        raise UnavailableError(f"TensorRT needs {', '.join(lacking)}. Run: {install_line(cuda_extra('device'))}")


@cache
def find_library() -> Library:
    """TensorRT where it is installed and there is a GPU, without which it cannot even parse; else TensorRT-RTX."""
    require_installed()
    name: Literal["tensorrt", "tensorrt_rtx"]
    if find_spec("tensorrt") and find_gpu():
        name = "tensorrt"
    elif find_spec("tensorrt_rtx"):
        name = "tensorrt_rtx"
    else:
        raise UnavailableError(f"TensorRT needs a GPU, and none was found. To build without one: {install_line('rtx')}")
    try:
        library = Library(name, import_module(name))
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} is installed, but cannot be imported: {summary(error)}") from error
    if library.is_older_than(_OLDEST_TENSORRT):
        fix = install_line(cuda_extra("tensorrt"))
        raise UnavailableError(f"{library} is too old; 10.13 or newer is needed. Run: {fix}")

    import polygraphy.config
    from polygraphy.logger import G_LOGGER

    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx
    G_LOGGER.use_python_logging_system = True  # it would print to stdout
    G_LOGGER.colors = G_LOGGER.letter = False
    G_LOGGER.module_severity = G_LOGGER.VERBOSE  # where TensorRT's account of an engine's memory is
    logger = logging.getLogger("Polygraphy")
    logger.addHandler(logging.NullHandler())
    logger.setLevel(1)
    logger.propagate = False
    return library


class Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._errors: list[str] = []
        self.memory: list[int] = []
        """The bytes that each profile works in. Only the log says, unless there is a GPU to load the engine on."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self._errors.append(record.getMessage().strip())
        elif found := re.search(r"Total Activation Memory: (\d+)", record.getMessage()):
            self.memory.append(int(found[1]))

    def __str__(self) -> str:
        # TensorRT-RTX complains of a missing driver in every build without one, and carries on.
        causes = [error for error in self._errors if "cudaError 35" not in error] or self._errors
        return " ".join(causes[:3]) or "it logged no cause"


@contextmanager
def logged_errors() -> Iterator[Messages]:
    messages, logger = Messages(), logging.getLogger("Polygraphy")
    logger.addHandler(messages)
    try:
        yield messages
    finally:
        logger.removeHandler(messages)
