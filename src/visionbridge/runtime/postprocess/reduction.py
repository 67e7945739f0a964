"""Reduces an image's embeddings after the tower, by pooling neighbours or by keeping those that differ most."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import BudgetError
from visionbridge.geometry.plans import Cut, PreprocessingPlan
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.postprocess.ordering import (
    count_embeddings,
    in_llm_order,
    is_lined,
    newline_embeddings,
    resampled,
)


@dataclass(frozen=True)
class Reduction:
    method: str
    shape: tuple[int, int]
    """The rows and columns of each item's embeddings afterwards. Selected embeddings make one row."""
    views: tuple["Reduction", ...] = ()
    """For views of different sizes, each one's own. `shape` is then one row of all that they keep."""


def why_unsound(manifest: Manifest, method: str) -> str | None:
    """Why the LLM could not read embeddings that were reduced in this way. None if it could."""
    layout, count = manifest.text and manifest.text.layout, manifest.embeddings_per_item
    if not manifest.spatial:
        return "they are learned queries and not places in the image, and the LLM expects all of them"
    if count is None and newline_embeddings(manifest) and not is_lined(manifest):
        return "each view's are read in an order of the model's own, up to its separator"
    if method == "select":
        broken = newline_embeddings(manifest) or (layout and layout.line_break)
        return "the LLM finds each one's place from the breaks between whole lines" if broken else None
    if count is not None and _side(manifest) ** 2 != count - newline_embeddings(manifest):
        return f"the {count} embeddings of a tile are not a square of places"
    if count is not None and manifest.geometry and len(set(manifest.geometry.tile)) > 1:
        return "its tiles are not square"
    return None


def _side(manifest: Manifest) -> int:
    return math.isqrt(manifest.embeddings_per_item or 0)


def plan_reduction(manifest: Manifest, plan: PreprocessingPlan, method: str, max_tokens: int) -> Reduction:
    """Keep as many embeddings as fit. Every tile keeps as many as the others, as the prompt's layout needs."""
    if plan.views:
        return _plan_views(manifest, plan, method, max_tokens)
    shapes: Iterable[tuple[int, int]]
    if method == "select":
        shapes = [(1, max(max_tokens // (1 if plan.native else plan.tiles), 1))]
    elif plan.native:
        shapes = (_grid_within(*plan.grid, places) for places in range(max_tokens, 0, -1))  # newlines take some
    else:
        shapes = [(side, side) for side in range(max(_side(manifest) - 1, 1), 0, -1)]
    for shape in shapes:
        if (count := count_embeddings(manifest, plan, shape)) <= max_tokens:
            return Reduction(method, shape)
    raise _too_few(plan.tiles, count, max_tokens)


def _grid_within(rows: int, columns: int, places: int) -> tuple[int, int]:
    rows = min(max(round(math.sqrt(places * rows / columns)), 1), rows, places)
    return rows, min(places // rows, columns)


def _too_few(tiles: int, needed: int, max_tokens: int) -> BudgetError:
    return BudgetError(
        f"Its {tiles} tiles need at least {needed} tokens, and max_tokens is {max_tokens}. "
        "Raise it, or choose the reduction 'resize'."
    )


def _plan_views(manifest: Manifest, plan: PreprocessingPlan, method: str, max_tokens: int) -> Reduction:
    """Each view keeps one embedding, and a share of the rest in proportion to its size."""
    if max_tokens < (count := len(plan.cuts)):
        raise _too_few(count, count, max_tokens)
    budgets = [1 + (max_tokens - count) * (cut.rows * cut.columns - 1) // (plan.tiles - count) for cut in plan.cuts]
    views = tuple(
        plan_reduction(manifest, _alone(plan, cut), method, budget)
        for cut, budget in zip(plan.cuts, budgets, strict=True)
    )
    return Reduction(method, (1, sum(math.prod(view.shape) for view in views)), views)


def _alone(plan: PreprocessingPlan, view: Cut) -> PreprocessingPlan:
    return PreprocessingPlan(plan.tile, (view,), (view.rows, view.columns), native=True)


def _reduce_views(
    manifest: Manifest, plan: PreprocessingPlan, embeddings: Array, reduction: Reduction
) -> ImageFeatures:
    parts, start = [], 0
    for cut, own in zip(plan.cuts, reduction.views, strict=True):
        end = start + cut.rows * cut.columns
        parts.append(reduce(manifest, _alone(plan, cut), embeddings[:, start:end], own).embeddings)
        start = end
    reduced = replace(plan, steps=tuple(Cut(*own.shape) for own in reduction.views))
    return in_llm_order(manifest, reduced, np.concatenate(parts)[None])


def reduce(manifest: Manifest, plan: PreprocessingPlan, embeddings: Array, reduction: Reduction) -> ImageFeatures:
    """As `in_llm_order`, with each item's embeddings reduced first."""
    if plan.views:
        return _reduce_views(manifest, plan, embeddings, reduction)
    hidden, layers = embeddings.shape[-1], 1 + manifest.deepstack
    embeddings = embeddings.reshape(len(embeddings) * layers, -1, hidden)
    if reduction.method == "select":
        choices = [_most_different(item, reduction.shape[1]) for item in embeddings[::layers]]
        chosen = [item.take(np.asarray(choices[i // layers], like=embeddings), 0) for i, item in enumerate(embeddings)]
        return replace(in_llm_order(manifest, plan, np.stack(chosen)), kept=choices[0] if plan.native else None)
    places = embeddings.shape[1] - newline_embeddings(manifest)
    grid = plan.grid if plan.native else (_side(manifest), _side(manifest))
    pooled = embeddings[:, :places].reshape(len(embeddings), *grid, hidden)
    for axis, length in enumerate(reduction.shape, 1):
        pooled = _pooled(pooled, axis, length, reduction.method)
    embeddings = np.concatenate([pooled.reshape(len(embeddings), -1, hidden), embeddings[:, places:]], axis=1)
    return in_llm_order(manifest, replace(plan, grid=reduction.shape) if plan.native else plan, embeddings)


def _pooled(embeddings: Array, axis: int, length: int, method: str) -> Array:
    """Pool one axis, in the windows of PyTorch's adaptive pooling."""
    if method == "bilinear":  # not a choice of the user's, but a model's own way with frames
        return resampled(embeddings, axis, length)
    old, rows = embeddings.shape[axis], embeddings.swapaxes(0, axis)
    parts = (rows[index * old // length : -(-(index + 1) * old // length)] for index in range(length))
    return np.stack([part.mean(0) if method == "average" else part.max(0) for part in parts]).swapaxes(0, axis)


def _most_different(embeddings: Array, count: int) -> np.ndarray:
    """Each next embedding is the one least like any that is already kept, so that blank areas are the first to go."""
    embeddings = to_numpy(embeddings)
    directions = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-30)
    kept = [int((directions @ directions.mean(0)).argmin())]
    likeness = np.full(len(embeddings), -np.inf, np.float32)
    for _ in range(count - 1):
        np.maximum(likeness, directions @ directions[kept[-1]], out=likeness)
        likeness[kept[-1]] = np.inf
        kept.append(int(likeness.argmin()))
    return np.sort(kept)
