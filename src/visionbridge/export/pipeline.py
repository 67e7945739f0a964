"""The steps of every export: run PyTorch, trace, derive and gate each variant, and then put the bundle in place."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from onnx_ir.passes import common as passes

from visionbridge import __version__
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.limits import enforce
from visionbridge.bundle.manifest import LayerProbe, Manifest, Precision, Tensor, Variant, parse_precision, split_names
from visionbridge.bundle.probes import Probe, Probes
from visionbridge.bundle.writing import seal, staging
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.export.checks.answers import LlmLoader
from visionbridge.export.checks.host_gates import host_gates
from visionbridge.export.checks.layer_probes import faithful_taps, find_taps
from visionbridge.export.checks.reference_outputs import TRACED_SIZES, ReferenceOutputs, gather_evidence
from visionbridge.export.graphs.files import save_variant
from visionbridge.export.precision.answering import AnswerGate
from visionbridge.export.precision.recipes import FORMATS
from visionbridge.export.processors.tokenizers import write_language, write_reader
from visionbridge.export.sources.base import ExportSource, TowerSource
from visionbridge.export.sources.digest import digest_of
from visionbridge.export.tracing import output_spec, trace
from visionbridge.export.variants import derive_variants, gate_variant
from visionbridge.progress import log, task
from visionbridge.runtime.backends.gpu.building import build_engine

_PROBES = "probes.safetensors"


def export(
    load: Callable[[], ExportSource],
    out: PathLike,
    precision: str | Sequence[str],
    calibration: PathLike | None,
    engine: bool,
    force: bool,
    load_llm: LlmLoader | None = None,
) -> Bundle:
    """`load` is called once `out` is known to be writable, since it may take minutes.

    With `load_llm`, 8-bit variants are judged by the LLM's answers.
    """
    precisions = list(map(parse_precision, split_names(precision)))
    if calibration is None and (lossy := [name for name in precisions if name in FORMATS]):
        raise VisionBridgeError(f"{lossy[0]} needs --calibration: typical images or, for a projector alone, features.")
    if load_llm is not None and not set(precisions) & set(FORMATS):
        raise VisionBridgeError(
            "--answers judges int8 and fp8 at export. For other precisions, use `verify --answers`."
        )
    target = Path(out).resolve()  # now, since replacing a bundle may remove the working directory
    with staging(target, force) as folder:
        manifest, evidence = _write_fp32(load(), folder, calibration)
        gc.collect()  # PyTorch's copy of the weights, which is no longer needed
        answers = None if load_llm is None else AnswerGate(seal(folder, manifest), load_llm, evidence.held_out_files)
        seal(folder, _add_variants(manifest, folder, precisions, evidence, answers))
    for wanted in precisions if engine else []:
        try:
            build_engine(target, wanted)
        except UnavailableError as error:
            log.warning("No %s engine was built. %s", wanted, error)
        except VisionBridgeError as error:
            raise type(error)(f"The bundle {target} was written, but without a {wanted} engine. {error}") from error
    return Bundle.open(target)


def _write_fp32(subject: ExportSource, folder: Path, calibration: PathLike | None) -> tuple[Manifest, ReferenceOutputs]:
    with task("Running PyTorch"):
        evidence = gather_evidence(subject, calibration)
    results = list(evidence.gates)
    enforce(results, "The preprocessing")
    with task("Tracing"):
        fp32, output, taps = _trace(subject, folder)

    language = subject.language
    manifest = Manifest(
        producer=f"visionbridge {__version__}",
        source=subject.source,
        tower=digest_of(subject),
        hidden_size=int(output.shape[2]),
        inputs=subject.inputs,
        output=output,
        deepstack=subject.deepstack,
        spatial=subject.spatial,
        instruction=write_reader(subject.reader, folder) if subject.reader else None,
        geometry=subject.geometry,
        text=write_language(language, folder) if language else None,
        variants={"fp32": fp32},
        probes=_PROBES,
    )
    if isinstance(subject, TowerSource):
        results += host_gates(subject, manifest, folder, evidence.images)
        enforce(results, f"What the runtime makes of the tower's {manifest.embeddings_per_item or 'own'} rows")
    Probes([Probe.sample(*case) for case in evidence.cases], language.embedding if language else None).save(
        folder / _PROBES
    )

    results += gate_variant(folder, fp32, "fp32", evidence)
    if isinstance(subject, TowerSource):
        taps = faithful_taps(taps, subject.reference, folder / fp32.graph, evidence.cases[0][0][:1])
    return msgspec.structs.replace(manifest, taps=tuple(taps), parity=tuple(results)), evidence


def _add_variants(
    manifest: Manifest,
    folder: Path,
    precisions: list[Precision],
    evidence: ReferenceOutputs,
    answers: AnswerGate | None,
) -> Manifest:
    variants, results = dict(manifest.variants), list(manifest.parity)
    graph = folder / variants["fp32"].graph
    for precision, variant, gates in derive_variants(graph, precisions, evidence, manifest.taps, answers):
        variants[precision] = variant
        results += gates
    return msgspec.structs.replace(manifest, variants=variants, parity=tuple(results))


def _trace(subject: ExportSource, folder: Path) -> tuple[Variant, Tensor, list[LayerProbe]]:
    module = subject.module
    model = trace(module, subject.inputs, TRACED_SIZES)
    output = output_spec(model)
    taps = find_taps(model, module, subject.reference.model) if isinstance(subject, TowerSource) else []
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of this machine
    return save_variant(model, folder, "fp32"), output, taps
