"""Results as plain text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from visionbridge.bundle.manifest import Engine, GateResult


def print_table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_gates(gates: Iterable["GateResult"]) -> None:
    from visionbridge.bundle.limits import describe, limit_of

    rows = [("Gate", "Measure", "Value", "Limit", "")]
    for gate in gates:
        name = gate.gate + ", simulated" * gate.simulated
        if not gate.metrics:
            rows.append((name, gate.failures[0], "", "", "FAIL"))
        for metric, value in gate.metrics.items():
            limit = limit_of(gate, metric)
            verdict = "" if limit is None else "pass" if limit.holds(value) else "FAIL"
            rows.append((name, metric.replace("_", " "), describe(metric, value), str(limit or ""), verdict))
            name = ""
    print_table(rows)


def describe_engine(engine: "Engine") -> str:
    from visionbridge.engines.library import title
    from visionbridge.engines.profiles import describe_limits

    state = f"passed its probes on {engine.proven_on}" if engine.proven_on else "built, not yet run"
    library, limits = title(engine.library, engine.version), describe_limits(engine.profiles)
    attention = "" if engine.fused_attention else "; attention may be unfused"
    return f"{engine.file}: {library}, {engine.target}, up to {limits} in a batch{attention}; {state}"
