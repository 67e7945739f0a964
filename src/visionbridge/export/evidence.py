"""Runs PyTorch once on seeded inputs, and keeps what every variant is then held to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image

from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.gates import compare_pixels
from visionbridge.bundle.manifest import GateResult
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.precision.calibration import sample_tiles
from visionbridge.export.subject import ImageSubject, ProjectorSubject, Subject
from visionbridge.runtime.drawings import extreme_tiles, scene
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.tiling import make_tiles

# Enlarged, shrunk, tall, thin and tiny.
_SIZES = (640, 480), (2311, 1733), (333, 1001), (701, 29), (17, 23)
_PROBE_TILES = 3
# Batch and tokens. None is the traced shape.
_PROJECTOR_SHAPES = (3, 1), (3, 7), (3, 197)
TRACED_SIZES = {"batch": 2, "tokens": 11}


@dataclass(frozen=True)
class Evidence:
    cases: list[tuple[np.ndarray, np.ndarray]]
    """Batches of the graph's input, each with PyTorch's rows."""
    extremes: np.ndarray
    """One more batch, made to provoke large activations."""
    images: list[Image.Image]
    gates: list[GateResult]
    tile: torch.Tensor | None = None
    """One tile, as the processor gives it."""
    fitting: np.ndarray | None = None
    """Tiles to calibrate on."""
    held_out: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Tiles of other calibration images, with PyTorch's rows."""


def gather_evidence(subject: Subject, calibration: PathLike | None) -> Evidence:
    return _from_images(subject, calibration) if isinstance(subject, ImageSubject) else _from_features(subject)


def _from_images(subject: ImageSubject, folder: PathLike | None) -> Evidence:
    reference, geometry = subject.reference, subject.geometry
    calibration = None if folder is None else sample_tiles(folder, geometry)
    images = [scene(*size, seed) for seed, size in enumerate(_SIZES)]
    sampled = []

    def pixels() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for index, image in enumerate(images):
            values = reference.pixel_values(image)
            # The whole of the first image, and a part of each of the others.
            sampled.append(values[len(values) // 2 if index else -1].clone())
            yield make_tiles(image, plan_image(geometry, *image.size)), reference.levels(values)

    gate = compare_pixels(pixels())
    values = torch.stack(sampled[:_PROBE_TILES])
    with _running(values):
        rows = reference.rows(values)
    evidence = Evidence([(reference.levels(values), rows)], extreme_tiles(*geometry.tile), images, [gate], values[:1])
    if calibration is None:
        return evidence
    held_out = calibration.held_out, reference.rows(reference.normalized(calibration.held_out))
    return replace(evidence, fitting=calibration.fitting, held_out=[held_out])


@torch.no_grad()
def _from_features(subject: ProjectorSubject) -> Evidence:
    random = np.random.default_rng(0)
    cases = []
    for shape in _PROJECTOR_SHAPES:
        features = torch.from_numpy(random.standard_normal((*shape, subject.width), np.float32))
        with _running(features):
            cases.append((features.numpy(), subject.module(features.clone()).numpy()))
    # Encoders' last layers have a few channels in the hundreds.
    extremes = cases[-1][0] * np.where(random.random(subject.width) < 0.02, 100, 4).astype(np.float32)
    return Evidence(cases, extremes, [], [])


@contextmanager
def _running(inputs: torch.Tensor) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise VisionBridgeError(
            f"The model itself fails on an input of shape {list(inputs.shape)}: {summary(error)}"
        ) from error
