"""Derives each precision from the FP32 graph, and gates it."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import enforce
from visionbridge.bundle.manifest import GateResult, LayerProbe, Precision, Variant
from visionbridge.export.checks.reference_outputs import ReferenceOutputs
from visionbridge.export.graphs.files import cpu_backend, save_variant, simulated_backend
from visionbridge.export.precision.answering import AnswerGate
from visionbridge.export.precision.half import HALVES, to_half
from visionbridge.export.precision.lossy import INSTEAD, Quantizer
from visionbridge.export.precision.ranges import survey
from visionbridge.export.precision.recipes import FORMATS
from visionbridge.export.precision.steadying import steadier
from visionbridge.progress import task
from visionbridge.runtime.backends.table import BACKENDS

_SUBJECT = "The exported tower"


def derive_variants(
    graph: Path,
    precisions: Sequence[Precision],
    evidence: ReferenceOutputs,
    taps: Sequence[LayerProbe],
    answers: AnswerGate | None,
) -> Iterator[tuple[Precision, Variant, list[GateResult]]]:
    """Each variant, written beside the FP32 graph, with the gates that it passed. Raises if one fails."""
    folder = graph.parent
    batches = [evidence.extremes, *(inputs for inputs, _ in evidence.cases + evidence.held_out)]
    surveyed = [item for batch in batches for item in batch.singles()]
    probes = [(batch[[i]], rows[[i]]) for batch, rows in evidence.cases for i in range(len(batch))]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for precision in [precision for precision in precisions if precision in HALVES]:
            peaks = survey(graph, surveyed) if precision == "fp16" else {}
            variant = save_variant(to_half(ir.load(graph), HALVES[precision], peaks), folder, precision)
            results = _measure(folder, variant, precision, evidence)
            items = [item for item, _ in probes]
            if precision == "fp16" and (model := steadier(graph, results[0], items, peaks, Path(scratch))):
                results = _measure(folder, save_variant(model, folder, precision), precision, evidence)
            enforce(results, _SUBJECT)
            yield precision, variant, results

        trials, untouched = [evidence.held_out, probes], {tap.value for tap in taps}
        quantizer = Quantizer(graph, Path(scratch), evidence.fitting, trials, surveyed, untouched, answers)
        for precision in [precision for precision in precisions if precision in FORMATS]:
            model, quantization, limits = quantizer.convert(precision)
            variant = save_variant(model, folder, precision)
            variant = msgspec.structs.replace(variant, quantization=quantization, limits=limits)
            yield precision, variant, gate_variant(folder, variant, precision, evidence, answers)


def gate_variant(
    folder: Path, variant: Variant, precision: Precision, evidence: ReferenceOutputs, answers: AnswerGate | None = None
) -> list[GateResult]:
    """Raises unless the variant passes."""
    results = _measure(folder, variant, precision, evidence, answers)
    enforce(results, _SUBJECT, INSTEAD.get(precision, ""))
    return results


def _measure(
    folder: Path, variant: Variant, precision: Precision, evidence: ReferenceOutputs, answers: AnswerGate | None = None
) -> list[GateResult]:
    """The graph that the CPU runs, if it runs this precision; and the one that a GPU runs, simulated."""
    openers = [cpu_backend] * (precision in BACKENDS["cpu"].precisions) + [simulated_backend] * (precision != "fp32")
    # Each case whole, and its last item alone: neither is the traced batch size.
    batches = [(inputs[part], rows[part]) for inputs, rows in evidence.cases for part in (slice(None), slice(-1, None))]
    if precision in FORMATS:
        batches += evidence.held_out
    results = []
    with task(f"Checking {precision}"):
        for open_backend in openers:
            backend = open_backend(folder, variant, precision)
            pairs = [pair for inputs, rows in batches for pair in zip(backend.run_batch(inputs), rows, strict=True)]
            results.append(compare_embeddings(pairs, precision, backend.simulated, variant.limits))
            if answers is not None and results[-1].passed:
                results.append(answers(backend))
    return results
