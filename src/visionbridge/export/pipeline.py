"""The steps of every export: run PyTorch, trace, derive each variant, gate it, and only then put the bundle in place."""

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from visionbridge import __version__
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.gates import compare_rows
from visionbridge.bundle.limits import enforce
from visionbridge.bundle.manifest import GateResult, Manifest, Precision, Tensor, Variant, parse_precision
from visionbridge.bundle.probes import Probe, Probes
from visionbridge.bundle.writing import seal, staging
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.export.evidence import TRACED_BATCH, TRACED_TOKENS, Evidence, gather_evidence
from visionbridge.export.graphs.files import save_variant
from visionbridge.export.language import compare_prompts, write_language
from visionbridge.export.precision.half import to_half
from visionbridge.export.precision.ranges import survey
from visionbridge.export.precision.simulation import simulated_backend
from visionbridge.export.subject import ImageSubject, Subject
from visionbridge.export.taps import faithful_taps, find_taps
from visionbridge.export.tracing import output_spec, trace
from visionbridge.progress import log, task
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend, open_session
from visionbridge.runtime.building import build_engine
from visionbridge.runtime.prompts import Prompter

_PROBES = "probes.safetensors"
_HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def export(
    load: Callable[[], Subject],
    out: PathLike,
    precision: str | Sequence[str],
    calibration: PathLike | None,
    engine: bool,
    force: bool,
) -> Bundle:
    """`load` is called once `out` is known to be writable, since it may take minutes."""
    names = precision.split(",") if isinstance(precision, str) else precision
    precisions = list(dict.fromkeys(map(parse_precision, names)))
    with staging(out, force) as folder:
        bundle = seal(folder, _write(load(), folder, precisions))
    if engine:
        for wanted in precisions:
            try:
                build_engine(out, wanted)
            except UnavailableError as error:
                log.warning("No %s engine was built. %s", wanted, error)
    return Bundle.open(out)


def _write(subject: Subject, folder: Path, precisions: list[Precision]) -> Manifest:
    with task("Running PyTorch"):
        evidence = gather_evidence(subject)
    results = list(evidence.gates)
    enforce(results, "The preprocessing")

    if isinstance(subject, ImageSubject):
        geometry = subject.geometry
        spec = Tensor("pixels", "uint8", ("batch", geometry.tile[1], geometry.tile[0], 3))
    else:
        geometry = None
        spec = Tensor("features", "float32", ("batch", "tokens", subject.width))
    with task("Tracing"):
        module = subject.module
        model = trace(module, spec, {"batch": TRACED_BATCH, "tokens": TRACED_TOKENS})
        output = output_spec(model)
        taps = find_taps(model, module, subject.reference.model) if isinstance(subject, ImageSubject) else []
        passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of this machine
        variants: dict[Precision, Variant] = {"fp32": save_variant(model, folder, "fp32")}
        del model

    language = subject.language
    text = None if language is None else write_language(language, folder)
    if language is not None and language.processor is not None:
        assert text is not None and geometry is not None
        prompter = Prompter(text, folder / text.tokenizer)
        results.append(compare_prompts(language, prompter, geometry, int(output.shape[1]), evidence.images))
        enforce(results, "The prompt, whose number of placeholders the processor's settings decide,")
    Probes([Probe.sample(*case) for case in evidence.cases], language and language.embedding).save(folder / _PROBES)

    results.append(_gate(folder, variants["fp32"], "fp32", evidence))
    if isinstance(subject, ImageSubject):
        assert evidence.tile is not None
        taps = faithful_taps(taps, subject.reference, folder / variants["fp32"].graph, evidence.tile)
    if lower := [precision for precision in precisions if precision != "fp32"]:
        graph = folder / variants["fp32"].graph
        batches = [evidence.extremes, *(inputs for inputs, _ in evidence.cases)]
        peaks = survey(graph, [item[None] for batch in batches for item in batch])
        for precision in lower:
            variants[precision] = save_variant(to_half(ir.load(graph), _HALVES[precision], peaks), folder, precision)
            results.append(_gate(folder, variants[precision], precision, evidence))
    return Manifest(
        producer=f"visionbridge {__version__}",
        source=subject.source,
        hidden_size=int(output.shape[2]),
        inputs=(spec,),
        output=output,
        geometry=geometry,
        text=text,
        variants=variants,
        probes=_PROBES,
        taps=tuple(taps),
        parity=tuple(results),
    )


def _gate(folder: Path, variant: Variant, precision: Precision, evidence: Evidence) -> GateResult:
    """Each case whole, and its last item alone. Neither is the traced batch size."""
    simulated = precision != "fp32"
    with task(f"Checking {precision}"):
        if simulated:
            backend = simulated_backend(folder / variant.graph, precision)
        else:
            backend = OnnxRuntimeBackend(open_session(folder / variant.runtime_graph), precision)
        pairs = (
            pair
            for inputs, rows in evidence.cases
            for part in (slice(None), slice(-1, None))
            for pair in zip(backend.run_whole(inputs[part]), rows[part], strict=True)
        )
        result = compare_rows(pairs, precision, simulated)
    enforce([result], "The exported tower")
    return result
