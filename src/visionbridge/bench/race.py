"""Times contenders in turns from bytes to embeddings, and measures the accuracy of each."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from visionbridge.bench.timing import Timing, time_in_turns
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.environment import available_memory
from visionbridge.progress import task
from visionbridge.runtime import Encoder
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.media.synthetic import USUAL_QUESTION

_COPIES_TO_LOAD = 4  # of the FP32 weights, which a contender may need while it is set up
Run = Callable[[Sequence[bytes]], Any]


@dataclass(frozen=True)
class Entry:
    name: str
    timing: Timing
    remark: str = ""
    is_accurate: bool = True
    """False if its embeddings miss even the gate for 8 bits."""


@dataclass(frozen=True)
class Section:
    title: str
    entries: list[Entry]
    """Ours is first."""


class Race:
    """When memory runs low, the contenders so far are timed and freed."""

    def __init__(self, first: Encoder, files: Sequence[bytes], batch: int, rounds: int) -> None:
        self._title = f"From bytes to embeddings: {len(files)} images, {batch} a call"
        self._calls = [files[start : start + batch] for start in range(0, len(files), batch)]
        self._rounds, self._on_gpu = rounds, first.gpu is not None
        with nullcontext(first) if first.precision == "fp32" else Encoder.load(first.bundle.location, "cpu") as exact:
            self._expected = _to_numpy(exact.encode(self._calls[0], prompt=USUAL_QUESTION))
        self._room = _COPIES_TO_LOAD * first.manifest.files[first.manifest.variants["fp32"].weights].size
        self._runs: dict[str, Callable[[], None]] = {}
        self._accuracy: dict[str, tuple[str, bool]] = {}
        self._timings: dict[str, Timing] = {}
        self._closing = ExitStack()
        self.groups = 0

    def enter(self, name: str, run: Run, close: Callable[[], None] = lambda: None) -> None:
        with task(f"Warming up {name}"):
            self._accuracy[name] = _accuracy(_to_numpy(run(self._calls[0])), self._expected)
            if self._on_gpu:
                _each(run, self._calls * 3)  # each shape is compiled and captured before it is timed
        self._runs[name] = partial(_each, run, self._calls)
        self._closing.callback(close)
        if available_memory() < self._room:
            self._time_group()

    def finish(self) -> Section:
        if self._runs:
            self._time_group()
        return Section(self._title, [Entry(name, one, *self._accuracy[name]) for name, one in self._timings.items()])

    def _time_group(self) -> None:
        self._timings |= time_in_turns("bytes to embeddings", self._runs, self._rounds, 1)
        self._runs.clear()
        self._closing.close()
        self.groups += 1


def _accuracy(embeddings: np.ndarray, expected: np.ndarray) -> tuple[str, bool]:
    gate = compare_embeddings([(embeddings, expected)], "int8")
    if not gate.metrics:
        return gate.failures[0], False
    cosines = f"cosine to FP32: worst {gate.metrics['worst_cosine']:.4f}, mean {gate.metrics['mean_cosine']:.6f}"
    return "fails the gate for 8 bits; " * (not gate.passed) + cosines, gate.passed


def _each(run: Run, calls: Sequence[Sequence[bytes]]) -> None:
    for call in calls:
        run(call)


def _to_numpy(result: Any) -> np.ndarray:
    if not isinstance(result, list):
        return result.float().cpu().numpy()
    embeddings = [image.embeddings for image in result]
    if result[0].deepstack is not None:  # in transformers' order
        embeddings += [image.deepstack[layer] for layer in range(len(result[0].deepstack)) for image in result]
    return np.concatenate(list(map(to_numpy, embeddings)))
