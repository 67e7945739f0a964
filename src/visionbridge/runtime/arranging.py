"""From the tower's rows for each item to the image's rows, in the LLM's order. It serves numpy and CuPy alike."""

import math

import numpy as np

from visionbridge.bundle.manifest import Manifest
from visionbridge.bundle.rules import BestFit
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.geometry.plans import Plan


def newline_rows(manifest: Manifest) -> int:
    """How many of each tile's rows, at its end, are not of the image."""
    return int(isinstance(manifest.geometry, BestFit))


def count_rows(manifest: Manifest, plan: Plan, shape: tuple[int, int] | None = None) -> int:
    """`shape` is the lines and columns that each item's rows are reduced to."""
    if manifest.rows_per_item is None:
        return math.prod(shape or plan.grid)
    rows = math.prod(shape) + newline_rows(manifest) if shape else manifest.rows_per_item
    if plan.unpadding is None:
        return rows * (len(plan.cuts) if plan.native else plan.tiles)
    lines, columns = plan.unpadding.lines(plan.grid, math.isqrt(rows)).shape
    return rows - 1 + lines * (columns + 1)


def arrange(manifest: Manifest, plan: Plan, rows: Array) -> ImageFeatures:
    """`rows` is `[items, rows, hidden]`."""
    if manifest.deepstack:
        layers = rows.reshape(1 + manifest.deepstack, -1, rows.shape[-1])
        return ImageFeatures(layers[0], plan.grid, layers[1:])
    if plan.unpadding is None:
        return ImageFeatures(rows.reshape(-1, rows.shape[-1]), plan.grid)
    (down, across), side, hidden = plan.grid, math.isqrt(rows.shape[1]), rows.shape[-1]
    lines = plan.unpadding.lines(plan.grid, side)
    whole = rows[:-1, :-1].reshape(down, across, side, side, hidden).swapaxes(1, 2)
    whole = whole.reshape(down * side, across * side, hidden)
    inner = whole[lines.top : down * side - lines.top, lines.left : across * side - lines.left]
    inner = _resampled(_resampled(inner, 0, lines.shape[0]), 1, lines.shape[1])
    ended = np.concatenate([inner, np.broadcast_to(rows[0, -1], (len(inner), 1, hidden))], axis=1)
    return ImageFeatures(np.concatenate([rows[-1, :-1], ended.reshape(-1, hidden)]), plan.grid)


def _resampled(rows: Array, axis: int, length: int) -> Array:
    """Bilinear, with no antialiasing."""
    if (old := rows.shape[axis]) == length:
        return rows
    places = np.maximum((np.arange(length, dtype=np.float32) + 0.5) * np.float32(old / length) - 0.5, 0)
    before = places.astype(np.int64)
    share = np.asarray((places - before).astype(np.float32).reshape(-1, *[1] * (2 - axis)), like=rows)
    first, second = (rows.take(np.asarray(np.minimum(i, old - 1), like=rows), axis) for i in (before, before + 1))
    return first + (second - first) * share
