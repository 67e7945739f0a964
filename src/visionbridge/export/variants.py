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
from visionbridge.export.precision.answer_gate import AnswerGate
from visionbridge.export.precision.fp32_layers import with_first_layers_in_fp32
from visionbridge.export.precision.half import HALF_TYPES, to_half
from visionbridge.export.precision.quantizer import ALTERNATIVES, Quantizer
from visionbridge.export.precision.ranges import measure_peaks
from visionbridge.export.precision.recipes import FORMATS
from visionbridge.progress import task
from visionbridge.runtime.backends.table import BACKENDS

_GATED = "The exported tower"


def derive_variants(
    graph: Path,
    precisions: Sequence[Precision],
    reference_outputs: ReferenceOutputs,
    layer_probes: Sequence[LayerProbe],
    answers: AnswerGate | None,
) -> Iterator[tuple[Precision, Variant, list[GateResult]]]:
    """Each variant, written beside the FP32 graph, with the gates that it passed. Raises if one fails."""
    folder = graph.parent
    batches = [
        reference_outputs.extremes,
        *(inputs for inputs, _ in reference_outputs.cases + reference_outputs.held_out),
    ]
    range_inputs = [item for batch in batches for item in batch.singles()]
    probes = [(batch[[i]], embeddings[[i]]) for batch, embeddings in reference_outputs.cases for i in range(len(batch))]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for precision in [precision for precision in precisions if precision in HALF_TYPES]:
            peaks = measure_peaks(graph, range_inputs) if precision == "fp16" else {}
            variant = save_variant(to_half(ir.load(graph), HALF_TYPES[precision], peaks), folder, precision)
            results = _measure(folder, variant, precision, reference_outputs)
            items = [item for item, _ in probes]
            if precision == "fp16" and (
                model := with_first_layers_in_fp32(graph, results[0], items, peaks, Path(scratch))
            ):
                results = _measure(folder, save_variant(model, folder, precision), precision, reference_outputs)
            enforce(results, _GATED)
            yield precision, variant, results

        trials, untouched = [reference_outputs.held_out, probes], {probe.value for probe in layer_probes}
        quantizer = Quantizer(graph, Path(scratch), reference_outputs.fitting, trials, range_inputs, untouched, answers)
        for precision in [precision for precision in precisions if precision in FORMATS]:
            model, quantization, limits = quantizer.convert(precision)
            variant = save_variant(model, folder, precision)
            variant = msgspec.structs.replace(variant, quantization=quantization, limits=limits)
            yield precision, variant, gate_variant(folder, variant, precision, reference_outputs, answers)


def gate_variant(
    folder: Path,
    variant: Variant,
    precision: Precision,
    reference_outputs: ReferenceOutputs,
    answers: AnswerGate | None = None,
) -> list[GateResult]:
    """Raises unless the variant passes."""
    results = _measure(folder, variant, precision, reference_outputs, answers)
    enforce(results, _GATED, ALTERNATIVES.get(precision, ""))
    return results


def _measure(
    folder: Path,
    variant: Variant,
    precision: Precision,
    reference_outputs: ReferenceOutputs,
    answers: AnswerGate | None = None,
) -> list[GateResult]:
    """The graph that the CPU runs, if it runs this precision; and the one that a GPU runs, simulated."""
    openers = [cpu_backend] * (precision in BACKENDS["cpu"].precisions) + [simulated_backend] * (precision != "fp32")
    # Each case whole, and its last item alone: neither is the traced batch size.
    batches = [
        (inputs[part], embeddings[part])
        for inputs, embeddings in reference_outputs.cases
        for part in (slice(None), slice(-1, None))
    ]
    if precision in FORMATS:
        batches += reference_outputs.held_out
    results = []
    with task(f"Checking {precision}"):
        for open_backend in openers:
            backend = open_backend(folder, variant, precision)
            pairs = [
                pair
                for inputs, embeddings in batches
                for pair in zip(backend.run_batch(inputs), embeddings, strict=True)
            ]
            results.append(compare_embeddings(pairs, precision, backend.simulated, variant.limits))
            if answers is not None and results[-1].passed:
                results.append(answers(backend))
    return results
