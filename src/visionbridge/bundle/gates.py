"""The gates: how far pixels and rows may be from PyTorch's. They know nothing of backends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from visionbridge.bundle.manifest import GateResult, Precision
from visionbridge.errors import GateError

Pairs = Iterable[tuple[np.ndarray, np.ndarray]]
"""Ours and the reference, for each image."""


@dataclass(frozen=True)
class Limit:
    metric: str
    bound: float
    at_least: bool = False

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value <= self.bound

    def __str__(self) -> str:
        return f"{'>=' if self.at_least else '<='} {self.bound:g}"


_HALF = Limit("mean_cosine", 0.9995, True), Limit("worst_cosine", 0.99, True), Limit("norm_error", 0.01)
_LOSSY = Limit("mean_cosine", 0.99, True), Limit("worst_cosine", 0.90, True), Limit("norm_error", 0.03)
_HALF_ANSWERS = Limit("top1_agreement", 0.98, True), Limit("kl", 0.001)
_LOSSY_ANSWERS = Limit("top1_agreement", 0.95, True), Limit("kl", 0.005)
LIMITS: dict[str, tuple[Limit, ...]] = {
    "pixels": (Limit("max_levels", 2), Limit("mean_levels", 0.1)),
    "prompt": (Limit("different_prompts", 0),),
    "fp32 rows": (Limit("relative_error", 1e-4),),
    "fp16 rows": _HALF,
    "bf16 rows": _HALF,
    "int8 rows": _LOSSY,
    "fp8 rows": _LOSSY,
    "fp32 answers": (Limit("different_answers", 0),),
    "fp16 answers": _HALF_ANSWERS,
    "bf16 answers": _HALF_ANSWERS,
    "int8 answers": _LOSSY_ANSWERS,
    "fp8 answers": _LOSSY_ANSWERS,
}


def judge(gate: str, metrics: Mapping[str, float], simulated: bool = False) -> GateResult:
    failures = tuple(
        f"{limit.metric} is {metrics[limit.metric]:.6g}, and must be {limit}"
        for limit in LIMITS[gate]
        if not limit.holds(metrics[limit.metric])
    )
    return GateResult(gate, {name: float(value) for name, value in metrics.items()}, failures, simulated)


def enforce(results: Sequence[GateResult], subject: str) -> None:
    if failures := [f"{result.gate}: {failure}" for result in results for failure in result.failures]:
        raise GateError(f"{subject} does not match PyTorch. {'; '.join(failures)}.")


def token_errors(ours: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's cosine and relative L2 error: two `[..., hidden]` arrays in, two `[...]` arrays out."""
    ours, reference = ours.astype(np.float64), reference.astype(np.float64)
    norms, reference_norms = np.linalg.norm(ours, axis=-1), np.linalg.norm(reference, axis=-1)
    distance = np.linalg.norm(ours - reference, axis=-1)
    cosine = (ours * reference).sum(-1) / np.maximum(norms * reference_norms, 1e-30)
    return np.where(distance == 0, 1.0, cosine), distance / np.maximum(reference_norms, 1e-30)


def compare_rows(pairs: Pairs, precision: Precision, simulated: bool = False) -> GateResult:
    gate = f"{precision} rows"
    cosines, errors, norm_errors = [], [], []
    for ours, reference in pairs:
        if ours.shape != reference.shape:
            return GateResult(gate, {}, (f"the shape is {ours.shape}, and must be {reference.shape}",), simulated)
        if not (np.isfinite(ours).all() and np.isfinite(reference).all()):
            return GateResult(gate, {}, ("the rows hold NaN or infinity",), simulated)
        cosine, error = token_errors(ours, reference)
        cosines.append(cosine.ravel())
        errors.append(error.max())
        norm, reference_norm = (float(np.linalg.norm(rows.astype(np.float64))) for rows in (ours, reference))
        norm_errors.append(abs(norm - reference_norm) / max(reference_norm, 1e-30))
    every = np.concatenate(cosines)
    metrics = {
        "mean_cosine": every.mean(),
        "worst_cosine": every.min(),
        "norm_error": max(norm_errors),
        "relative_error": max(errors),
    }
    return judge(gate, metrics, simulated)


def compare_pixels(pairs: Pairs) -> GateResult:
    """`[tiles, height, width, 3]` in levels of 0 to 255. The worst image counts."""
    largest = mean = 0.0
    for ours, reference in pairs:
        if ours.shape != reference.shape:
            return GateResult("pixels", {}, (f"the tiles' shape is {ours.shape}, and must be {reference.shape}",))
        difference = np.abs(ours.astype(np.int16) - reference)
        largest, mean = max(largest, float(difference.max())), max(mean, float(difference.mean()))
    return judge("pixels", {"max_levels": largest, "mean_levels": mean})
