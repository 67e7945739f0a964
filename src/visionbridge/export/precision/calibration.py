"""What each linear layer sees in calibration."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.errors import VisionBridgeError
from visionbridge.export.graphs.files import open_derived
from visionbridge.export.precision.linears import find_groups
from visionbridge.progress import track

_WIDEST_MOMENTS = 5120
_TYPICAL_TOKENS = 1024
_STRIP = 256


class Activations:
    """What one group of linear layers was fed, in constant memory."""

    def __init__(self, tiles: int) -> None:
        self._tiles = tiles
        self._random = np.random.default_rng(0)
        self._typical: list[np.ndarray] = []
        self.peak: np.ndarray = np.zeros((), np.float32)
        self._sum: np.ndarray = np.zeros((), np.float32)
        self._products: np.ndarray | None = None
        self._origin: np.ndarray | None = None
        self.tokens = 0

    def add(self, values: np.ndarray) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.tokens += len(tokens)
        self.peak = np.maximum(self.peak, np.abs(tokens).max())
        self._typical.append(tokens[self._random.permutation(len(tokens))[: -(-_TYPICAL_TOKENS // self._tiles)]])
        if (width := tokens.shape[1]) > _WIDEST_MOMENTS:
            return
        if self._products is None:
            self._origin, self._products = tokens.mean(0), np.zeros((width, width), np.float32)
        # Summed about a point near the mean, or float32 would lose a small spread beside a large offset.
        centred = tokens - self._origin
        self._sum = self._sum + centred.sum(0)
        for start in range(0, width, _STRIP):  # the upper triangle, which is half of the work
            self._products[start : start + _STRIP, start:] += centred[:, start : start + _STRIP].T @ centred[:, start:]

    def moments(self, about: np.ndarray) -> np.ndarray | None:
        """The mean outer product of `x - about`. None if the input is too wide to keep it, or too few were seen."""
        count = self.tokens
        if self._products is None or count < 2 * len(self._products):
            return None
        mean = self._sum / count
        offset = mean + self._origin - about
        products = np.triu(self._products) + np.triu(self._products, 1).T
        return products / count - np.outer(mean, mean) + np.outer(offset, offset)

    @property
    def typical(self) -> np.ndarray:
        return np.concatenate(self._typical)


def observe(graph: Path, items: Sequence[Batch]) -> dict[str, Activations]:
    model = ir.load(graph)
    groups = find_groups(model)
    if not groups:
        raise VisionBridgeError("The model has no linear layer to quantize.")
    model.graph.outputs[:] = [linears[0].input for linears in groups.values()]
    session = open_derived(model, graph.parent)
    seen = {name: Activations(len(items)) for name in groups}
    for item in track(items, "Calibrating"):
        for name, values in zip(groups, session.run(None, item.feed(session)), strict=True):
            seen[name].add(values)
    return seen
