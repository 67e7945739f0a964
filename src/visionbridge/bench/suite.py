"""`visionbridge bench`: times a bundle and its peers, which are other ways to compute the same embeddings."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from visionbridge.bench import startup
from visionbridge.bench.contenders import label, load_contenders, recommendation
from visionbridge.bench.race import Entry, Race, Run, Section
from visionbridge.bench.timing import synthetic_jpegs, time_in_turns
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.gates import compare_pixels
from visionbridge.bundle.manifest import split_names
from visionbridge.environment import install_line, missing, require
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.geometry import plan_image
from visionbridge.progress import task
from visionbridge.runtime import Encoder, load_image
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
    others = load_contenders(bundle, backend, precisions, device, results.notes)
    encoders = [first := next(others)]
    results.notes.append(first.tower.description + ". The cache is off. Each figure is a median.")
    files = [_checked(path) for path in find_images(images)] if images else synthetic_jpegs(640, 480, batch)
    if peer_names == "auto" and missing("export"):
        results.notes.append(f"No peer was timed, since PyTorch is not installed: {install_line('export')}")
    elif peer_names == "auto" and first.manifest.source.tower_modules:
        on_cpu = ["transformers-bf16", "onnx", *["openvino"] * (not missing("openvino"))]
        names = ["transformers", *(on_cpu if first.tower.gpu is None else ["tuned"])]

    if names:
        require("Timing peers", "export")
    race = Race(first, files, batch, max(rounds, FEWEST_ROUNDS))
    race.enter(label(first), _encoding(first))
    for encoder in others:
        encoders.append(encoder)
        race.enter(label(encoder), _encoding(encoder), encoder.close)
    with tempfile.TemporaryDirectory() as folder:
        if names:
            from visionbridge.export.sources.models import load_source

            source = load_source(first.bundle, model, None, trust_remote_code)
            _enter_peers(race, names, source, first, Path(folder), results.notes)
        results.sections.append(race.finish())
    if race.groups > 1:
        results.notes.append(
            f"The contenders did not fit in memory together, so they were timed in {race.groups} groups."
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


def _encoding(encoder: Encoder) -> Run:
    return partial(encoder.encode, on_device=True, prompt=USUAL_QUESTION)


def _enter_peers(
    race: Race, names: Sequence[str], source: "TowerSource", ours: Encoder, folder: Path, notes: list[str]
) -> None:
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
    for name in names:
        try:
            with task(f"Setting up {PEERS[name]}"):
                run = makers[name]()
        except Exception as error:  # another project's failure is a finding, and the rest can still be timed
            notes.append(f"{PEERS[name]} could not be set up: {summary(error)}")
        else:
            race.enter(PEERS[name], run)
            del run  # or it would be held while the next is made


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
