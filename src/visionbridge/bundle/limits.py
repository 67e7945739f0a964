"""The gates' limits: how far results may be from PyTorch's. bundle.gates measures against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from visionbridge.bundle.manifest import GateResult
from visionbridge.errors import GateError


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
    "image use": (Limit("wrong_image_kl", 1e-4, True),),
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


def enforce(results: Sequence[GateResult], subject: str, cause: str = "") -> None:
    if failures := [f"{result.gate}: {failure}" for result in results for failure in result.failures]:
        raise GateError(f"{subject} does not match PyTorch. {'; '.join(failures)}. {cause}".rstrip())


def limit_of(result: GateResult, metric: str) -> Limit | None:
    """None for a figure that is only reported. A gate's name may end in what it was run on, in brackets."""
    return next((limit for limit in LIMITS[result.gate.partition(" (")[0]] if limit.metric == metric), None)


def has_margin(result: GateResult, share: float) -> bool:
    """Whether a rows gate was passed with no more than this share of each limit's allowance used."""
    for metric, value in result.metrics.items():
        if limit := limit_of(result, metric):
            error, allowed = (1 - value, 1 - limit.bound) if limit.at_least else (value, limit.bound)
            if error > allowed * share:
                return False
    return result.passed


def describe(metric: str, value: float) -> str:
    return f"{value:.6f}" if "cosine" in metric else f"{value:.3g}"
