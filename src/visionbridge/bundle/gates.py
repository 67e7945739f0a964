"""Compares pixels and embeddings with PyTorch's. It knows nothing of backends."""

from collections.abc import Iterable

import numpy as np

from visionbridge.bundle.limits import Limits, judge
from visionbridge.bundle.manifest import GateResult, Precision

NOT_FINITE = "the rows hold NaN or infinity"
Pairs = Iterable[tuple[np.ndarray, np.ndarray]]
"""For each image, our array and PyTorch's."""


def token_errors(ours: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's cosine and relative L2 error: two `[..., hidden]` arrays in, two `[...]` arrays out."""
    ours, reference = ours.astype(np.float64), reference.astype(np.float64)
    norms, reference_norms = np.linalg.norm(ours, axis=-1), np.linalg.norm(reference, axis=-1)
    distance = np.linalg.norm(ours - reference, axis=-1)
    cosine = (ours * reference).sum(-1) / np.maximum(norms * reference_norms, 1e-30)
    return np.where(distance == 0, 1.0, cosine), distance / np.maximum(reference_norms, 1e-30)


class EmbeddingComparison:
    """The gate on embeddings, which reports name `rows`. It takes one image at a time, in constant memory."""

    def __init__(self, precision: Precision, simulated: bool = False, limits: Limits = ()) -> None:
        self._gate, self._simulated, self._limits = f"{precision} rows", simulated, limits
        self._fault: str | None = None
        self._tokens = 0
        self._cosine_sum, self._worst_cosine, self._norm_error, self._relative_error = 0.0, 1.0, 0.0, 0.0
        self._mean_relative_error = 0.0

    def add(self, ours: np.ndarray, reference: np.ndarray) -> None:
        if ours.shape != reference.shape:
            self._fault = f"the shape is {ours.shape}, and must be {reference.shape}"
        elif not (np.isfinite(ours).all() and np.isfinite(reference).all()):
            self._fault = NOT_FINITE
        else:
            cosine, error = token_errors(ours, reference)
            norm, expected = (float(np.linalg.norm(embeddings.astype(np.float64))) for embeddings in (ours, reference))
            self._tokens += cosine.size
            self._cosine_sum += cosine.sum()
            self._worst_cosine = min(self._worst_cosine, cosine.min())
            self._norm_error = max(self._norm_error, abs(norm - expected) / max(expected, 1e-30))
            self._relative_error = max(self._relative_error, error.max())
            self._mean_relative_error = max(self._mean_relative_error, error.mean())

    def result(self) -> GateResult:
        if self._fault or not self._tokens:
            return GateResult(self._gate, {}, (self._fault or "there were no embeddings to compare",), self._simulated)
        metrics = {
            "mean_cosine": self._cosine_sum / self._tokens,
            "worst_cosine": self._worst_cosine,
            "norm_error": self._norm_error,
            "mean_relative_error": self._mean_relative_error,
            "relative_error": self._relative_error,
        }
        return judge(self._gate, metrics, self._simulated, self._limits)


class PixelComparison:
    """The pixels gate, on `[tiles, height, width, 3]` in levels of 0 to 255. The worst image counts."""

    def __init__(self) -> None:
        self._fault: str | None = None
        self._largest = self._mean = 0.0

    def add(self, ours: np.ndarray, reference: np.ndarray) -> None:
        if ours.shape != reference.shape:
            self._fault = f"the tiles' shape is {ours.shape}, and must be {reference.shape}"
        else:
            difference = np.abs(ours.astype(np.int16) - reference)
            self._largest, self._mean = max(self._largest, difference.max()), max(self._mean, difference.mean())

    def result(self) -> GateResult:
        if self._fault:
            return GateResult("pixels", {}, (self._fault,))
        return judge("pixels", {"max_levels": self._largest, "mean_levels": self._mean})


def _compare(comparison: EmbeddingComparison | PixelComparison, pairs: Pairs) -> GateResult:
    for pair in pairs:
        comparison.add(*pair)
    return comparison.result()


def compare_embeddings(pairs: Pairs, precision: Precision, simulated: bool = False, limits: Limits = ()) -> GateResult:
    """Judge by `limits`, such as those that a bundle records, or by the precision's own if there are none."""
    return _compare(EmbeddingComparison(precision, simulated, limits), pairs)


def compare_pixels(pairs: Pairs) -> GateResult:
    return _compare(PixelComparison(), pairs)
