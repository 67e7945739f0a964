"""The gates' limits: how far results may be from PyTorch's. bundle.gates measures against them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from visionbridge.bundle.manifest import GateResult, Limit, Manifest
from visionbridge.errors import GateError

Limits = tuple[Limit, ...]


def _cosines(mean: float, worst: float, norm: float) -> Limits:
    return Limit("mean_cosine", mean, True), Limit("worst_cosine", worst, True), Limit("norm_error", norm)


_HALF, _LOSSY = _cosines(0.9995, 0.99, 0.01), _cosines(0.999, 0.95, 0.03)
WITH_ANSWERS = _cosines(0.99, 0.90, 0.03)
"""Enough for an 8-bit variant that has also passed the gate on answers."""
_HALF_ANSWERS = Limit("top1_agreement", 0.98, True), Limit("kl", 0.001), Limit("opening_kl", 0.001)
_LOSSY_ANSWERS = Limit("top1_agreement", 0.95, True), Limit("kl", 0.005), Limit("opening_kl", 0.005)
LIMITS: dict[str, Limits] = {
    "pixels": (Limit("max_levels", 2), Limit("mean_levels", 0.1)),
    "prompt": (Limit("different_prompts", 0),),
    "image use": (Limit("wrong_image_kl", 1e-4, True),),
    "fp32 rows": (Limit("mean_relative_error", 1e-4), Limit("relative_error", 5e-3)),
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
_BEFORE_FORMAT_3 = LIMITS | {
    "fp32 rows": (Limit("relative_error", 1e-4),),
    "int8 rows": WITH_ANSWERS,
    "fp8 rows": WITH_ANSWERS,
}


def with_earlier_limits(manifest: Manifest) -> Manifest:
    """A manifest of format 1 or 2, with the limits that it was held to and does not record."""
    variants = {name: replace(v, limits=_BEFORE_FORMAT_3[f"{name} rows"]) for name, v in manifest.variants.items()}
    # A gate's name may end in what it was run on, in brackets.
    parity = [replace(r, limits=_BEFORE_FORMAT_3.get(r.gate.partition(" (")[0], ())) for r in manifest.parity]
    return replace(manifest, variants=variants, parity=tuple(parity))


def judge(gate: str, metrics: Mapping[str, float], simulated: bool = False, limits: Limits = ()) -> GateResult:
    """By the gate's own limits, unless others are given."""
    limits = limits or LIMITS[gate]
    failures = tuple(
        f"{limit.metric} is {metrics[limit.metric]:.6g}, and must be {limit}"
        for limit in limits
        if not limit.holds(metrics[limit.metric])
    )
    return GateResult(gate, {name: float(value) for name, value in metrics.items()}, failures, simulated, limits)


def enforce(results: Sequence[GateResult], subject: str, cause: str = "") -> None:
    if failures := [f"{result.gate}: {failure}" for result in results for failure in result.failures]:
        raise GateError(f"{subject} does not match PyTorch. {'; '.join(failures)}. {cause}".rstrip())


def limit_of(result: GateResult, metric: str) -> Limit | None:
    """None for a figure that is only reported."""
    return next((limit for limit in result.limits if limit.metric == metric), None)


def has_margin(result: GateResult, share: float) -> bool:
    """Whether a gate was passed with no more than this share of each limit's allowance used."""
    for metric, value in result.metrics.items():
        if limit := limit_of(result, metric):
            error, allowed = (1 - value, 1 - limit.bound) if limit.at_least else (value, limit.bound)
            if error > allowed * share:
                return False
    return result.passed


def describe(metric: str, value: float) -> str:
    if "cosine" in metric:
        return f"{value:.6f}"
    return f"{value:.0f}" if value.is_integer() else f"{value:.3g}"
