"""The steps of every export: run PyTorch, trace, derive and gate each variant, and then put the bundle in place."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from visionbridge.export.checks.layer_probes import find_layer_probes, matching_layer_probes
from visionbridge.export.checks.reference_outputs import TRACED_SIZES, ReferenceOutputs, run_reference
from visionbridge.export.checks.video import ClipComparison, ReferenceClip, synthetic_clip
from visionbridge.export.graphs.files import cpu_backend, save_variant
from visionbridge.export.precision.answer_gate import AnswerGate
from visionbridge.export.precision.recipes import FORMATS
from visionbridge.export.processors.tokenizers import write_language, write_reader
from visionbridge.export.sources.base import ExportSource, TowerSource
from visionbridge.export.sources.digest import digest_of
from visionbridge.export.tracing import drop_weights, output_spec, trace
from visionbridge.export.variants import derive_variants, gate_variant
from visionbridge.progress import log, task
from visionbridge.runtime.backends.gpu.building import build_engine
from visionbridge.runtime.prompting.prompts import Prompter

_PROBES, _VIDEO_TEMPLATE = "probes.safetensors", "video_chat_template.jinja"
_WITHOUT_VIDEO = "To export for images alone, pass --no-video."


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
        manifest, reference_outputs = _write_fp32(load(), folder, calibration)
        gc.collect()  # PyTorch's copy of the weights, which is no longer needed
        answers = (
            None if load_llm is None else AnswerGate(seal(folder, manifest), load_llm, reference_outputs.held_out_files)
        )
        seal(folder, _add_variants(manifest, folder, precisions, reference_outputs, answers))
    for wanted in precisions if engine else []:
        try:
            build_engine(target, wanted)
        except UnavailableError as error:
            log.warning("No %s engine was built. %s", wanted, error)
        except VisionBridgeError as error:
            raise type(error)(f"The bundle {target} was written, but without a {wanted} engine. {error}") from error
    return Bundle.open(target)


def _write_fp32(source: ExportSource, folder: Path, calibration: PathLike | None) -> tuple[Manifest, ReferenceOutputs]:
    with task("Running PyTorch"):
        reference_outputs = run_reference(source, calibration)
    results = list(reference_outputs.gates)
    enforce(results, "The preprocessing")
    with task("Tracing"):
        fp32, output, layer_probes = _trace(source, folder)

    language = source.language
    manifest = Manifest(
        producer=f"visionbridge {__version__}",
        source=source.provenance,
        tower=digest_of(source),
        hidden_size=int(output.shape[2]),
        inputs=source.inputs,
        output=output,
        deepstack=source.deepstack,
        spatial=source.spatial,
        instruction=write_reader(source.reader, folder) if source.reader else None,
        geometry=source.geometry,
        text=write_language(language, folder) if language else None,
        variants={"fp32": fp32},
        probes=_PROBES,
    )
    if isinstance(source, TowerSource):
        results += host_gates(source, manifest, folder, reference_outputs.images)
        enforce(
            results, f"The runtime's prompt or arrangement for the tower's {manifest.embeddings_per_item or 'own'} rows"
        )
        manifest, clip = _with_video(manifest, source, folder)
        if clip is not None and (case := clip.pairs_case()):
            reference_outputs = replace(reference_outputs, cases=[*reference_outputs.cases, case])
    Probes([Probe.sample(*case) for case in reference_outputs.cases], language.embedding if language else None).save(
        folder / _PROBES
    )

    results += gate_variant(folder, fp32, "fp32", reference_outputs)
    if isinstance(source, TowerSource):
        if clip is not None and manifest.text is not None:
            with task("Checking video"):
                prompter = Prompter(manifest.text, (folder / manifest.text.tokenizer).read_bytes())
                comparison = ClipComparison(source.reference, prompter, cpu_backend(folder, fp32, "fp32"))
                comparison.add(clip)
                results += comparison.results()
                del comparison  # its session has a copy of the weights
            enforce(results, "Video", _WITHOUT_VIDEO)
        layer_probes = matching_layer_probes(
            layer_probes, source.reference, folder / fp32.graph, reference_outputs.cases[0][0][:1]
        )
    return msgspec.structs.replace(manifest, taps=tuple(layer_probes), parity=tuple(results)), reference_outputs


def _with_video(manifest: Manifest, source: TowerSource, folder: Path) -> tuple[Manifest, ReferenceClip | None]:
    """The manifest with its account of video, and PyTorch's results for a synthetic clip."""
    if isinstance(support := source.video, str):
        return msgspec.structs.replace(manifest, no_video=support), None
    assert manifest.text is not None
    layout = support.layout
    if support.chat_template is not None:
        (folder / _VIDEO_TEMPLATE).write_text(support.chat_template, "utf-8")
        layout = msgspec.structs.replace(layout, chat_template=_VIDEO_TEMPLATE)
    text = msgspec.structs.replace(manifest.text, video=layout)
    manifest = msgspec.structs.replace(manifest, video=support.settings, text=text)
    with task("Running PyTorch on a clip"):
        try:
            return manifest, ReferenceClip.run(source.reference, synthetic_clip(manifest))
        except VisionBridgeError as error:
            raise type(error)(f"A clip cannot be checked. {error} {_WITHOUT_VIDEO}") from error


def _add_variants(
    manifest: Manifest,
    folder: Path,
    precisions: list[Precision],
    reference_outputs: ReferenceOutputs,
    answers: AnswerGate | None,
) -> Manifest:
    variants, results = dict(manifest.variants), list(manifest.parity)
    graph = folder / variants["fp32"].graph
    for precision, variant, gates in derive_variants(graph, precisions, reference_outputs, manifest.taps, answers):
        variants[precision] = variant
        results += gates
    return msgspec.structs.replace(manifest, variants=variants, parity=tuple(results))


def _trace(source: ExportSource, folder: Path) -> tuple[Variant, Tensor, list[LayerProbe]]:
    module = source.module
    model = trace(module, source.inputs, TRACED_SIZES)
    output = output_spec(model)
    layer_probes = find_layer_probes(model, module, source.reference.model) if isinstance(source, TowerSource) else []
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of this machine
    variant = save_variant(model, folder, "fp32")
    drop_weights(model.graph.initializers.values())
    return variant, output, layer_probes
