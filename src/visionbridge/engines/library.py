"""Finds TensorRT or TensorRT-RTX, and collects what it logs, since it reports the cause of a failure nowhere else."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from visionbridge.engines.gpu import find_gpu
from visionbridge.environment import install_line, require
from visionbridge.errors import UnavailableError, summary

_OLDEST_TENSORRT = (10, 14)  # the first that reads ONNX Attention


@dataclass(frozen=True)
class Library:
    name: Literal["tensorrt", "tensorrt_rtx"]
    trt: Any

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    def __str__(self) -> str:
        return title(self.name, self.version)


def title(name: str, version: str) -> str:
    return f"{'TensorRT-RTX' if name == 'tensorrt_rtx' else 'TensorRT'} {version}"


@cache
def find_library() -> Library:
    """TensorRT where it is installed and there is a GPU, without which it cannot even parse; else TensorRT-RTX."""
    name: Literal["tensorrt", "tensorrt_rtx"]
    if find_spec("tensorrt") and find_gpu():
        name = "tensorrt"
    elif find_spec("tensorrt_rtx"):
        name = "tensorrt_rtx"
    elif find_spec("tensorrt"):
        raise UnavailableError(f"TensorRT needs a GPU, and none was found. To build without one: {install_line('rtx')}")
    else:
        raise UnavailableError(
            f"TensorRT is missing. Run {install_line('tensorrt')} or, to build with no GPU, {install_line('rtx')}"
        )
    require("TensorRT", "rtx" if name == "tensorrt_rtx" else "tensorrt")
    try:
        library = Library(name, import_module(name))
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} is installed, but cannot be imported: {summary(error)}") from error
    if not library.is_rtx and tuple(map(int, library.version.split(".")[:2])) < _OLDEST_TENSORRT:
        raise UnavailableError(f"{library} is too old; 10.14 or newer is needed. Run: {install_line('tensorrt')}")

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
