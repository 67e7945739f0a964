"""Runs PyTorch once on seeded inputs, and keeps what every variant is then held to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.gates import PixelComparison
from visionbridge.bundle.manifest import GateResult
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.checks.items import centre_of, grid_batch, our_items, picture_of, tiles_of, together
from visionbridge.export.precision.sampling import Calibration, sample_features, sample_items
from visionbridge.export.sources.base import ExportSource, ProjectorSource, TowerSource
from visionbridge.runtime.batching import BatchKey
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.media.synthetic import extreme_tiles, scene

# Enlarged, shrunk, tall, thin and tiny.
_SIZES = (640, 480), (2311, 1733), (333, 1001), (701, 29), (17, 23)
_PROBE_TILES = 3
# In merged patches: with partial windows on both edges, longer than a table of positions, and tiny.
_PROBE_GRIDS = (9, 14), (2, 27), (3, 2)
_EXTREME_PIXELS = 224
# Batch and tokens. All differ from the traced shape.
_PROJECTOR_SHAPES = (3, 1), (3, 7), (3, 197)
TRACED_SIZES = {"batch": 2, "tokens": 11, "patches": 22, "windows": 3, "groups": 6, "side": 5, "length": 5}
Case = tuple[Batch, np.ndarray]
"""A batch of the graph's inputs, with PyTorch's embeddings."""


@dataclass(frozen=True)
class ReferenceOutputs:
    cases: list[Case]
    extremes: Batch
    """One more batch, made to provoke large activations."""
    images: list[Image.Image]
    gates: list[GateResult]
    fitting: list[Batch] = field(default_factory=list)
    """Single items to calibrate on."""
    held_out: list[Case] = field(default_factory=list)
    """Single items of other calibration files."""
    held_out_files: list[Path | Page] = field(default_factory=list)


def run_reference(source: ExportSource, calibration: PathLike | None) -> ReferenceOutputs:
    if isinstance(source, ProjectorSource):
        return _from_features(source, calibration)
    video = None if isinstance(source.video, str) else source.video.settings
    sample = None if calibration is None else sample_items(calibration, source.geometry, source.instruction(), video)
    reference_outputs = _from_images(source)
    if sample is None:
        return reference_outputs
    held_out = [(item, source.reference.embeddings(item)) for item in sample.held_out]
    return replace(reference_outputs, fitting=sample.fitting, held_out=held_out, held_out_files=sample.held_out_files)


def _from_images(source: TowerSource) -> ReferenceOutputs:
    reference, geometry, instruction = source.reference, source.geometry, source.instruction()
    images = [scene(*size, seed) for seed, size in enumerate(_SIZES)]
    pixels, sampled = PixelComparison(), []
    for index, image in enumerate(images):
        items = reference.items(image, instruction)
        pixels.add(tiles_of(our_items(geometry, image)), tiles_of(items))
        # The whole of the first image, and a part of each of the others.
        sampled.append(items[len(items) // 2 if index else -1])

    if geometry.is_native:
        pictures = [picture_of(centre_of(sampled[1], geometry, *grid)) for grid in _PROBE_GRIDS]
        if not geometry.takes_any_grid:
            pictures = list(map(picture_of, sampled[1::-1]))  # a tile, and a whole image
        batches = [grid_batch(geometry, np.stack([picture, 255 - picture[::-1]])) for picture in pictures]
        extremes = centre_of(sampled[1], geometry, *[_EXTREME_PIXELS // geometry.tile[0]] * 2)
        extremes = grid_batch(geometry, extreme_tiles(*picture_of(extremes).shape[1::-1]))
    else:
        batches = [together(sampled[:_PROBE_TILES])]
        if (other := source.instruction("Hi")) is not None:
            batches.append(BatchKey(None, other).batch(geometry, batches[0].items[:2]))
        extremes = Batch(extreme_tiles(*geometry.tile), batches[0].tables)
    cases = []
    for batch in batches:
        with _running(batch):
            cases.append((batch, reference.embeddings(batch)))
    return ReferenceOutputs(cases, extremes, images, [pixels.result()])


@torch.no_grad()
def _from_features(source: ProjectorSource, calibration: PathLike | None) -> ReferenceOutputs:
    random = np.random.default_rng(0)
    sample = Calibration([], []) if calibration is None else sample_features(calibration, source.width)
    # The probes get the mean and spread of the calibration features, so that the bundle stores none of those.
    typical = np.concatenate([item.items[0] for item in sample.fitting] or [np.outer([-1, 1], np.ones(source.width))])

    def case(batch: Batch) -> Case:
        with _running(batch):
            return batch, source.module(torch.tensor(batch.items)).numpy()

    synthetic = [random.normal(typical.mean(0), typical.std(0), (*shape, source.width)) for shape in _PROJECTOR_SHAPES]
    cases = [case(Batch(features.astype(np.float32))) for features in synthetic]
    # Encoders' last layers have a few channels in the hundreds.
    extremes = cases[-1][0].items * np.where(random.random(source.width) < 0.02, 100, 4).astype(np.float32)
    return ReferenceOutputs(cases, Batch(extremes), [], [], sample.fitting, list(map(case, sample.held_out)))


@contextmanager
def _running(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise VisionBridgeError(
            f"The model itself fails on an input of shape {list(batch.items.shape)}: {summary(error)}"
        ) from error
