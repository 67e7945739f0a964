"""`visionbridge bench`: times a bundle and its peers, which are other ways to compute the same embeddings."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from visionbridge.bench import startup
from visionbridge.bench.contenders import label, load_contenders, recommendation
from visionbridge.bench.timing import Timing, synthetic_jpegs, time_in_turns
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.gates import compare_embeddings, compare_pixels
from visionbridge.bundle.manifest import split_names
from visionbridge.environment import install_line, missing, require
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.geometry import plan_image
from visionbridge.progress import task
from visionbridge.runtime import Encoder, load_image
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.synthetic import USUAL_QUESTION
from visionbridge.runtime.media.tiling import make_tiles

if TYPE_CHECKING:
    from visionbridge.export.sources.base import TowerSource

PEERS = {
    "transformers": "transformers",
    "transformers-bf16": "transformers, bf16",
    "onnx": "transformers' ONNX export",
    "openvino": "OpenVINO at its defaults",
    "tuned": "tuned PyTorch",
}
_PHOTO = 4000, 3000
FEWEST_ROUNDS = 3
"""For a ratio."""
_FASTER = 1.05  # a smaller gain than this is within the noise
Run = Callable[[Sequence[bytes]], Any]


@dataclass(frozen=True)
class Entry:
    name: str
    timing: Timing
    remark: str = ""
    is_accurate: bool = True
    """False if its embeddings miss even the gate for 8 bits."""


@dataclass(frozen=True)
class Section:
    title: str
    entries: list[Entry]
    """Ours is first."""


@dataclass
class Results:
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run_suite(
    bundle: PathLike,
    images: Sequence[Path] | None,
    backend: str,
    precisions: str,
    peer_names: str,
    batch: int,
    rounds: int,
    model: str | None,
    device: int,
    trust_remote_code: bool,
) -> Results:
    names = [] if peer_names in ("auto", "none") else split_names(peer_names)
    if unknown := [name for name in names if name not in PEERS]:
        raise VisionBridgeError(f"Unknown peer {unknown[0]!r}. Choose from: auto, none, {', '.join(PEERS)}.")
    results = Results()
    encoders = load_contenders(bundle, backend, precisions, device, results.notes)
    first = encoders[0]
    results.notes.append(first.tower.description + ". The cache is off. Each figure is a median.")
    files = [_checked(path) for path in find_images(images)] if images else synthetic_jpegs(640, 480, batch)
    if peer_names == "auto" and missing("export"):
        results.notes.append(f"No peer was timed, since PyTorch is not installed: {install_line('export')}")
    elif peer_names == "auto" and first.manifest.source.tower_modules:
        on_cpu = ["transformers-bf16", "onnx", *["openvino"] * (not missing("openvino"))]
        names = ["transformers", *(on_cpu if first.tower.gpu is None else ["tuned"])]

    runs: dict[str, Run] = {
        label(encoder): partial(encoder.encode, on_device=True, prompt=USUAL_QUESTION) for encoder in encoders
    }
    with tempfile.TemporaryDirectory() as folder:
        if names:
            require("Timing peers", "export")
            from visionbridge.export.sources.models import load_source

            source = load_source(first.bundle, model, None, trust_remote_code)
            runs |= _peers(names, source, first, Path(folder), results.notes)
        exact = first if first.precision == "fp32" else Encoder.load(bundle, "cpu", cache_bytes=0)
        results.sections.append(
            _bytes_to_embeddings(runs, exact, files, batch, max(rounds, FEWEST_ROUNDS), first.gpu is not None)
        )
    times = {entry.name: entry.timing.median for entry in results.sections[0].entries}
    for encoder in encoders[1:]:
        if encoder.precision != first.precision and times[label(first)] < times[label(encoder)] * _FASTER:
            results.notes.append(f"On {encoder.backend}, {encoder.precision} is no faster than {first.precision} here.")
    if names:
        results.sections += filter(None, [_resizing(first, source), _startup(first, model, device, rounds)])
    accurate = {entry.name: entry.timing.median for entry in results.sections[0].entries if entry.is_accurate}
    results.notes.append(recommendation(encoders, accurate))
    return results


def _checked(path: Path) -> bytes:
    load_image(path)  # so that an unreadable file is named
    return path.read_bytes()


def _peers(
    names: Sequence[str], source: "TowerSource", ours: Encoder, folder: Path, notes: list[str]
) -> dict[str, Run]:
    import torch

    from visionbridge.bench import peers

    device = "cpu" if ours.tower.gpu is None else f"cuda:{ours.tower.gpu.index}"
    makers: dict[str, Callable[[], Run]] = {
        "transformers": partial(peers.documented, source, device, torch.float32 if device == "cpu" else torch.float16),
        "transformers-bf16": partial(peers.documented, source, device, torch.bfloat16),
        "onnx": partial(peers.exported, source, folder),
        "openvino": partial(peers.openvino_defaults, source, ours.bundle),
        "tuned": partial(peers.Tuned, source, device),
    }
    runs = {}
    for name in names:
        with task(f"Setting up {PEERS[name]}"):
            try:
                runs[PEERS[name]] = makers[name]()
            except Exception as error:  # another project's failure is a finding, and the rest can still be timed
                notes.append(f"{PEERS[name]} could not be set up: {summary(error)}")
    return runs


def _bytes_to_embeddings(
    runs: Mapping[str, Run], exact: Encoder, files: Sequence[bytes], batch: int, rounds: int, on_gpu: bool
) -> Section:
    calls = [files[start : start + batch] for start in range(0, len(files), batch)]
    accuracy, expected = {}, _to_numpy(exact.encode(calls[0], prompt=USUAL_QUESTION))
    with task("Warming up", len(runs)) as advance:
        for name, run in runs.items():
            accuracy[name] = _accuracy(_to_numpy(run(calls[0])), expected)
            if on_gpu:
                for call in calls * 3:  # each shape is compiled and captured before it is timed
                    run(call)
            advance(1)
    timings = time_in_turns(
        "bytes to embeddings", {name: partial(_each, run, calls) for name, run in runs.items()}, rounds, 1
    )
    title = f"From bytes to embeddings: {len(files)} images, {batch} a call"
    return Section(title, [Entry(name, timing, *accuracy[name]) for name, timing in timings.items()])


def _accuracy(embeddings: np.ndarray, expected: np.ndarray) -> tuple[str, bool]:
    gate = compare_embeddings([(embeddings, expected)], "int8")
    if not gate.metrics:
        return gate.failures[0], False
    cosines = f"cosine to FP32: worst {gate.metrics['worst_cosine']:.4f}, mean {gate.metrics['mean_cosine']:.6f}"
    return "fails the gate for 8 bits; " * (not gate.passed) + cosines, gate.passed


def _each(run: Run, calls: Sequence[Sequence[bytes]]) -> None:
    for call in calls:
        run(call)


def _to_numpy(result: Any) -> np.ndarray:
    if not isinstance(result, list):
        return result.float().cpu().numpy()
    embeddings = [image.embeddings for image in result]
    if result[0].deepstack is not None:  # in transformers' order
        embeddings += [image.deepstack[layer] for layer in range(len(result[0].deepstack)) for image in result]
    return np.concatenate(list(map(to_numpy, embeddings)))


def _resizing(encoder: Encoder, source: "TowerSource") -> Section:
    from visionbridge.bench.peers import default_processor
    from visionbridge.export.checks.items import tiles_of

    assert encoder.manifest.geometry is not None
    photo, processor = load_image(synthetic_jpegs(*_PHOTO, 1)[0]), default_processor(source)
    ours = partial(make_tiles, photo, plan_image(encoder.manifest.geometry, *_PHOTO))
    gate = compare_pixels([(ours(), tiles_of(source.reference.items(photo)))])
    remark = (
        f"inside the pixel gate: off by {gate.metrics['max_levels']:g} at most" if gate.passed else gate.failures[0]
    )
    timings = time_in_turns("resizing", {"visionbridge": ours, "transformers": partial(processor, [photo])}, 15)
    entries = [Entry(name, timing, remark * (name == "visionbridge")) for name, timing in timings.items()]
    return Section("Resizing and tiling a 12-megapixel photo on the CPU", entries)


def _startup(encoder: Encoder, model: str | None, device: int, rounds: int) -> Section | None:
    """None for a checkpoint in its authors' layout, which transformers cannot load by itself."""
    from visionbridge.checkpoints.locating import Checkpoint
    from visionbridge.checkpoints.originals import Original, converted

    if isinstance(source := converted(Checkpoint.of(encoder.bundle, model, "--model")), Original):
        return None
    placement = ("float32", "cpu") if encoder.tower.gpu is None else ("float16", f"cuda:{device}")
    programs = {
        "visionbridge": (startup.OURS, encoder.bundle.location, encoder.backend, encoder.precision, str(device)),
        "transformers": (startup.TRANSFORMERS, source.location, source.revision or "", *placement),
    }
    peaks = {name: startup.start(*program) for name, program in programs.items()}  # this also warms the disk cache
    timings = time_in_turns(
        "start-up", {name: partial(startup.start, *program) for name, program in programs.items()}, rounds
    )
    entries = [Entry(name, timing, f"peak memory {peaks[name] / 1e6:.0f} MB") for name, timing in timings.items()]
    return Section("From process start to ready", entries)
