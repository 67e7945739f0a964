"""Tells on the host whether some of a batch's tiles may be equal.

Finding equal tiles on the GPU makes the host wait for it. Photos have none, so that is done only when a sample of the
pixels suggests it, as it does for a page's margins or an image that is given twice. A wrong guess only costs time.
"""

from collections.abc import Iterable

import numpy as np

from visionbridge.geometry.plans import Cut, PreprocessingPlan
from visionbridge.runtime.backends.gpu.decoding import Decoded
from visionbridge.runtime.backends.gpu.tools import turned

_SAMPLES = 8  # along each edge of a tile


def may_repeat(images: Iterable[tuple[Decoded, PreprocessingPlan]]) -> bool:
    marks = [mark for image, plan in images for mark in _marks(image, plan)]
    return len(set(marks)) < len(marks)


def _marks(image: Decoded, plan: PreprocessingPlan) -> list[object]:
    """One for each item that the tower gets, taken from about where it lies in the image."""
    if not isinstance(image.pixels, np.ndarray):  # decoded on the GPU
        return [image.source.content]
    pixels, marks = turned(image.pixels, image.orientation), []
    for cut in {Cut()} if plan.native else set(plan.cuts):
        down, across = _places(pixels.shape[0], cut.rows), _places(pixels.shape[1], cut.columns)
        tiles = pixels[down[:, None, :, None], across[None, :, None, :]].reshape(cut.rows * cut.columns, -1)
        marks += [tile.tobytes() for tile in tiles]
    return list(marks)


def _places(length: int, tiles: int) -> np.ndarray:
    """`[tiles, samples]`, evenly spread."""
    count = tiles * _SAMPLES
    return ((2 * np.arange(count) + 1) * length // (2 * count)).reshape(tiles, _SAMPLES)
