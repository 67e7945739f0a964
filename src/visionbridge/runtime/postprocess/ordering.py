"""Puts the tower's output for an image's items into the order that the LLM reads. It serves numpy and CuPy alike."""

import math
from collections.abc import Sequence

import numpy as np

from visionbridge.bundle.manifest import Manifest
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.features import Array, ImageFeatures


def newline_embeddings(manifest: Manifest) -> int:
    """How many of each tile's embeddings, at its end, are the model's newline."""
    return manifest.geometry.newline_embeddings if manifest.geometry else 0


def is_lined(manifest: Manifest) -> bool:
    return manifest.geometry is not None and manifest.geometry.is_lined


def count_embeddings(manifest: Manifest, plan: PreprocessingPlan, shape: tuple[int, int] | None = None) -> int:
    """How many the image gives the LLM. `shape` is the rows and columns that each item's are reduced to, if any."""
    if plan.views:
        return math.prod(shape) if shape else plan.tiles + newline_embeddings(manifest)
    if is_lined(manifest):
        rows, columns = shape or plan.grid
        return rows * (columns + 1) + 2
    if manifest.embeddings_per_item is None:
        return math.prod(shape or plan.grid)
    per_item = math.prod(shape) + newline_embeddings(manifest) if shape else manifest.embeddings_per_item
    if plan.unpadding is None:
        return per_item * (len(plan.cuts) if plan.native else plan.tiles)
    rows, columns = plan.unpadding.kept(plan.grid, math.isqrt(per_item)).shape
    return per_item - 1 + rows * (columns + 1)


def joined_items(plan: PreprocessingPlan, parts: Sequence[Array]) -> Array:
    """The tower's outputs for one image as one array. Views differ in length, so they become one long item."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1 if plan.views else 0)


def in_llm_order(manifest: Manifest, plan: PreprocessingPlan, output: Array) -> ImageFeatures:
    """`output` is the tower's for one image, `[items, tokens, hidden]`, as `joined_items` gives it."""
    hidden = output.shape[-1]
    if plan.views:
        return ImageFeatures(_ordered_views(manifest, plan, output[0]), plan.grid, tile_tokens=plan.tile_tokens)
    if is_lined(manifest):
        grid, (opening, newline, closing) = output[0, :-3].reshape(*plan.grid, hidden), output[0, -3:, None]
        return ImageFeatures(np.concatenate([opening, _lines(grid, newline), closing]), plan.grid)
    if manifest.deepstack:
        items = output.reshape(1 if plan.native else plan.tiles, 1 + manifest.deepstack, -1, hidden)
        layers = items.swapaxes(0, 1).reshape(1 + manifest.deepstack, -1, hidden)
        return ImageFeatures(layers[0], plan.grid, layers[1:])
    if plan.unpadding is None:
        return ImageFeatures(output.reshape(-1, hidden), plan.grid)

    # The whole image comes first. Then come the tiles as one grid, less its padding, with a newline after each row.
    (down, across), side = plan.grid, math.isqrt(output.shape[1])
    whole_image, newline, kept = output[-1, :-1], output[0, -1], plan.unpadding.kept(plan.grid, side)
    grid = output[:-1, :-1].reshape(down, across, side, side, hidden).swapaxes(1, 2)
    grid = grid.reshape(down * side, across * side, hidden)
    grid = grid[kept.top : down * side - kept.top, kept.left : across * side - kept.left]
    grid = resampled(resampled(grid, 0, kept.shape[0]), 1, kept.shape[1])
    return ImageFeatures(np.concatenate([whole_image, _lines(grid, newline)]), plan.grid)


def _lines(grid: Array, newline: Array) -> Array:
    """`[rows, columns, hidden]` as one sequence, with the newline after each row."""
    rows, _, hidden = grid.shape
    return np.concatenate([grid, np.broadcast_to(newline, (rows, 1, hidden))], axis=1).reshape(-1, hidden)


def _ordered_views(manifest: Manifest, plan: PreprocessingPlan, embeddings: Array) -> Array:
    """Where each view ends in the model's newline, the tiles' are dropped."""
    newline, count = newline_embeddings(manifest), math.prod(plan.grid)
    if not count or not (newline or plan.overview_first):
        return embeddings
    end, hidden = count * (plan.tile_tokens + newline), embeddings.shape[1]
    tiles = embeddings[:end].reshape(count, -1, hidden)[:, : plan.tile_tokens].reshape(-1, hidden)
    return np.concatenate([embeddings[end:], tiles] if plan.overview_first else [tiles, embeddings[end:]])


def resampled(grid: Array, axis: int, length: int) -> Array:
    """Resample one axis of an array, bilinearly and with no antialiasing."""
    if (old := grid.shape[axis]) == length:
        return grid
    places = np.maximum((np.arange(length, dtype=np.float32) + 0.5) * np.float32(old / length) - 0.5, 0)
    before = places.astype(np.int64)
    share = np.asarray((places - before).astype(np.float32).reshape(-1, *[1] * (grid.ndim - 1 - axis)), like=grid)
    first, second = (grid.take(np.asarray(np.minimum(i, old - 1), like=grid), axis) for i in (before, before + 1))
    return first + (second - first) * share
