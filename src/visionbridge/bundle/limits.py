"""The gates' limits: how far results may be from PyTorch's. bundle.gates measures against them.

The figures are in limits.json, which the C++ build embeds too.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from visionbridge.bundle.manifest import GateResult, Limit, Manifest
from visionbridge.errors import GateError
from visionbridge.records import Record

Limits = tuple[Limit, ...]


class _LimitsFile(Record, frozen=True):
    sets: dict[str, Limits]
    gates: dict[str, str]
    """The name of each gate's set. The gate on a precision's embeddings is called, for example, `fp16 rows`."""
    before_format_3: dict[str, str]
    """The gates that had another set in formats 1 and 2."""


_FILE = msgspec.json.decode(Path(__file__).with_name("limits.json").read_bytes(), type=_LimitsFile)
LIMITS = {gate: _FILE.sets[name] for gate, name in _FILE.gates.items()}
WITH_ANSWERS = _FILE.sets["8-bit embeddings, looser"]
"""Enough for an 8-bit variant that has also passed the gate on answers."""
_BEFORE_FORMAT_3 = LIMITS | {gate: _FILE.sets[name] for gate, name in _FILE.before_format_3.items()}


def with_earlier_limits(manifest: Manifest) -> Manifest:
    """A manifest of format 1 or 2, with the limits that it was held to and does not record."""
    variants = {name: replace(v, limits=_BEFORE_FORMAT_3[f"{name} rows"]) for name, v in manifest.variants.items()}
    # A gate's name may end in what it was run on, in brackets.
    parity = [replace(r, limits=_BEFORE_FORMAT_3.get(r.gate.partition(" (")[0], ())) for r in manifest.parity]
    return replace(manifest, variants=variants, parity=tuple(parity))


def judge(gate: str, metrics: Mapping[str, float], simulated: bool = False, limits: Limits = ()) -> GateResult:
    """Compare the metrics with `limits`, or with the gate's own limits if none are given."""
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
    """The limit that a metric was judged by, or None if it was only reported."""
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
