"""`verify`: decides what can be checked here, and checks it."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import msgspec

from visionbridge import __version__
from visionbridge.bundle.folder import Bundle, PathLike, describe_file
from visionbridge.bundle.manifest import MANIFEST, parse_precision, split_names
from visionbridge.bundle.writing import refuse_other_kind, replacing
from visionbridge.defaults import MAX_NEW_TOKENS, QUESTIONS
from visionbridge.environment import install_line, missing, require
from visionbridge.errors import NoSourceError, UnavailableError, VisionBridgeError
from visionbridge.parity.inputs import named_inputs
from visionbridge.parity.page import is_report, render
from visionbridge.parity.results import Report, VariantResult
from visionbridge.progress import task
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.backends.choice import can_use_gpu, open_backend
from visionbridge.runtime.backends.self_check import run_probes
from visionbridge.runtime.backends.table import BACKENDS
from visionbridge.runtime.encoder import Input
from visionbridge.runtime.media.page_choice import PageChoice, PageNumbers
from visionbridge.runtime.media.video.clips import Video

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin

    from visionbridge.export.sources.base import TowerSource
    from visionbridge.export.sources.models import SourceModel

# By the name that each is imported under.
_PACKAGES = "torch", "transformers", "peft", "timm", "onnxruntime", "tensorrt", "tensorrt_rtx"


def verify(
    bundle: PathLike,
    images: Input | Iterable[Input] | None = None,
    backend: str = "auto",
    precision: str | Sequence[str] = "auto",
    answers: bool = False,
    *,
    model: "SourceModel | None" = None,
    processor: "PathLike | ProcessorMixin | BaseImageProcessor | None" = None,
    llm: PathLike | None = None,
    parts: Mapping[str, PathLike] | None = None,
    questions: Sequence[str] = QUESTIONS,
    max_new_tokens: int = MAX_NEW_TOKENS,
    all_tiles: bool = False,
    fps: float | None = None,
    frames: int | None = None,
    start: float | None = None,
    end: float | None = None,
    pages: PageNumbers | None = None,
    dpi: float | None = None,
    probes_only: bool = False,
    page: PathLike | None = None,
    device: int = 0,
    trust_remote_code: bool = False,
) -> Report:
    """Compare a bundle with its source in PyTorch.

    Args:
        bundle: The bundle's folder.
        images: Files, folders or anything that `encode` takes, videos too. A PDF or a TIFF, as a path or bytes, is
            compared page by page. By default, three synthetic images and, if the bundle takes video, a synthetic clip.
        backend: As in `Encoder.load`.
        precision: One or several, or `all`. A CPU simulates those that it cannot run.
        answers: Compare the LLM's answers too, on every tile of an image and a few frames of a video.
        model: The source, if the bundle cannot find it: a hub id, a folder, a loaded model, or `(encoder, projector)`.
        processor: The source's processor, if that is not the checkpoint's own.
        llm: The language model's hub id or folder, if the bundle cannot find it.
        parts: Where an `encoder`, `projector`, `adapter` or borrowed `processor` now is.
        questions: What the LLM is asked about each image or video.
        max_new_tokens: How far an answer is followed.
        all_tiles: Compare embeddings on every tile and frame, not on three of each image or video.
        fps, frames, start, end: As in `Video`, for each video that is given as a file.
        pages, dpi: As in `load_pages`, for each PDF or TIFF.
        probes_only: Check only the embeddings stored in the bundle, which needs neither the source nor PyTorch.
        page: An HTML file to write the report to.
        device: The GPU's index.
        trust_remote_code: Let a checkpoint run its own code.

    Returns:
        Every gate's result. A failed gate is not an error: see `Report.passed` and `Report.check`.

    Raises:
        NoSourceError: The source cannot be found, and is not named.
        UnavailableError: PyTorch or the backend is missing.
        VisionBridgeError: The bundle is damaged, or an image, a video or an option is bad.
    """
    opened = Bundle.open(bundle)
    asked = images is not None or answers or model is not None or bool(parts)
    if asked and (probes_only or opened.manifest.geometry is None):
        raise VisionBridgeError("Only the probes are checked here, so images, answers and a model cannot be used.")
    if max_new_tokens < 1 or (answers and not questions):
        raise VisionBridgeError("Comparing answers needs a question, and max_new_tokens of 1 or more.")
    if page is not None:
        refuse_other_kind(page, "a report of `verify`", is_report)
    choice: dict[str, Any] = {"fps": fps, "frames": frames, "start": start, "end": end}
    Video(b"", **choice)  # It raises if they are bad.
    choice = {name: one for name, one in choice.items() if one is not None}
    inputs = named_inputs(images, opened.manifest, choice, PageChoice.parse(pages, dpi))
    with task("Comparing checksums"):
        for name in _files_to_check(opened):
            opened.checked(name)
    towers = [open_tower(opened, backend, name, device) for name in _precisions(opened, precision)]
    variants = [VariantResult(tower.name, tower.precision, tower.description, []) for tower in towers]
    report = Report(
        opened.location if opened.hub else opened.folder.name, "", variants, [], producer=opened.manifest.producer
    )
    report.sha256, provenance = describe_file(opened.folder / MANIFEST).sha256, opened.manifest.source

    with nullcontext() if page is None else replacing(page) as partial:
        if probes_only or opened.manifest.geometry is None:
            report.probes_only = True
            report.notes.append("Only the probes were checked, against the embeddings that PyTorch gave at export.")
        else:
            source = _load_source(opened, model, processor, trust_remote_code, parts)
            from visionbridge.parity.comparison import Comparison

            # What was loaded, which the user may have named in place of what the bundle came from.
            loaded = source.provenance
            provenance = loaded if loaded.tower_modules else msgspec.structs.replace(provenance, parts=loaded.parts)
            comparison = Comparison(opened, source, towers, report, all_tiles, keep_pictures=page is not None)
            if answers:
                llm = llm or (model if isinstance(model, str | os.PathLike) else None)
                comparison.ask(questions, llm, trust_remote_code, (parts or {}).get("adapter"), max_new_tokens)
            comparison.run(inputs, with_synthetic_clip=images is None)
        for tower, variant in zip(towers, variants, strict=True):
            with task(f"Running the {tower.precision} probes"):
                probes = run_probes(opened, tower)
            variant.gates.append(msgspec.structs.replace(probes, gate=f"{probes.gate} (probes)"))
            if failed := next((gate for gate in variant.gates if not gate.passed), None):
                variant.fault = f"The first stage that fails is {failed.gate}: {'; '.join(failed.failures)}."
                if " rows" in failed.gate and "(video)" not in failed.gate:
                    variant.fault += _where_it_diverges(variant)
        report.source, report.revision, report.parts = provenance.name, provenance.revision, provenance.parts
        report.versions = _versions()
        if partial is not None:
            partial.write_text(render(report), "utf-8", "replace")
    return report


def _versions() -> dict[str, str]:
    used = {name: str(sys.modules[name].__version__) for name in _PACKAGES if sys.modules.get(name)}
    return {"visionbridge": __version__, **used}


def _files_to_check(bundle: Bundle) -> list[str]:
    """From the hub, a lower precision or an engine is downloaded, and checked, only if it is loaded."""
    manifest = bundle.manifest
    lower = [variant for precision, variant in manifest.variants.items() if precision != "fp32"]
    optional = {name for variant in lower for name in (variant.graph, variant.runtime_graph, variant.weights)}
    optional |= {engine.file for engine in manifest.engines}
    return [name for name in manifest.files if bundle.hub is None or name not in optional]


def _precisions(bundle: Bundle, precision: str | Sequence[str]) -> Sequence[str]:
    if precision == "all":
        return list(bundle.manifest.variants)
    return split_names(precision)


def open_tower(bundle: Bundle, backend: str, precision: str, device: int) -> Backend:
    """As `Encoder.load` would, but a CPU simulates a precision that it cannot run."""
    on_cpu = backend == "cpu" or (backend == "auto" and not device and not can_use_gpu())
    if precision == "auto" or not on_cpu or parse_precision(precision) in BACKENDS["cpu"].precisions:
        return open_backend(bundle, backend, precision, device)
    wanted = parse_precision(precision)
    require(f"Simulating {wanted} on the CPU", "export")
    from visionbridge.export.graphs.files import simulated_backend

    variant = bundle.variant(wanted)
    for name in variant.graph, variant.weights:
        bundle.checked(name)
    return simulated_backend(bundle.folder, variant, wanted)


def _load_source(
    bundle: Bundle,
    model: "SourceModel | None",
    processor: "PathLike | ProcessorMixin | BaseImageProcessor | None",
    trust: bool,
    parts: Mapping[str, PathLike] | None,
) -> "TowerSource":
    instead = "To check only the embeddings that are stored in the bundle, pass --probes-only."
    if lacking := missing("export"):
        raise UnavailableError(
            f"Comparing with PyTorch needs {', '.join(lacking)}. {instead} Otherwise run: {install_line('export')}"
        )
    from visionbridge.export.sources.models import load_source

    try:
        return load_source(bundle, model, processor, trust, parts)
    except NoSourceError as error:
        raise NoSourceError(f"{error} {instead}") from error


def _where_it_diverges(variant: VariantResult) -> str:
    if first := next((layer for layer in variant.layers if layer.diverges), None):
        return f" It first diverges at {first.name}."
    if variant.layers and variant.backend != "cpu":
        return f" No block of its graph diverges on the CPU, which points to {variant.description}."
    return ""
