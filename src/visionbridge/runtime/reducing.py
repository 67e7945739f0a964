"""Fewer rows for an image, after the tower: by pooling neighbours, or by keeping those that differ most."""

import math
from dataclasses import dataclass, replace

import numpy as np

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import BudgetError
from visionbridge.runtime.arranging import arrange, count_rows, newline_rows
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.geometry.plans import Plan


@dataclass(frozen=True)
class Reduction:
    method: str
    shape: tuple[int, int]
    """The lines and columns that each item's rows become. Selected rows make one line."""


def unsound(manifest: Manifest, method: str) -> str | None:
    """Why the LLM could not read rows that were reduced in this way."""
    layout, rows = manifest.text and manifest.text.layout, manifest.rows_per_item
    if not manifest.spatial:
        return "they are learned queries, which it expects every one of, and not places in the image"
    if method == "select":
        broken = newline_rows(manifest) or (layout and layout.line_break)
        return "it finds each row's place from the breaks between whole lines" if broken else None
    if rows is not None and _side(manifest) ** 2 != rows - newline_rows(manifest):
        return f"the {rows} rows of a tile are not a square of places"
    if rows is not None and manifest.geometry and len(set(manifest.geometry.tile)) > 1:
        return "its tiles are not square"
    return None


def _side(manifest: Manifest) -> int:
    return math.isqrt(manifest.rows_per_item or 0)


def plan_reduction(manifest: Manifest, plan: Plan, method: str, max_tokens: int) -> Reduction:
    """The most rows that fit. Every tile keeps as many as the others, as the prompt's layout needs."""
    if method == "select":
        shapes = [(1, max(max_tokens // (1 if plan.native else plan.tiles), 1))]
    elif plan.native:
        lines, columns = plan.grid
        lines = min(max(round(math.sqrt(max_tokens * lines / columns)), 1), lines, max_tokens)
        shapes = [(lines, min(max_tokens // lines, columns))]
    else:
        shapes = [(side, side) for side in range(max(_side(manifest) - 1, 1), 0, -1)]
    for shape in shapes:
        if (count := count_rows(manifest, plan, shape)) <= max_tokens:
            return Reduction(method, shape)
    raise BudgetError(
        f"Its {plan.tiles} tiles need at least {count} tokens, and max_tokens is {max_tokens}. "
        "Raise it, or choose the reduction 'resize'."
    )


def reduce(manifest: Manifest, plan: Plan, rows: Array, reduction: Reduction) -> ImageFeatures:
    """As `arrange`, with each item's rows reduced first."""
    hidden, layers = rows.shape[-1], 1 + manifest.deepstack
    rows = rows.reshape(len(rows) * layers, -1, hidden)
    if reduction.method == "select":
        choices = [_most_different(item, reduction.shape[1]) for item in rows[::layers]]
        chosen = [item.take(np.asarray(choices[i // layers], like=rows), 0) for i, item in enumerate(rows)]
        return replace(arrange(manifest, plan, np.stack(chosen)), kept=choices[0] if plan.native else None)
    places = rows.shape[1] - newline_rows(manifest)
    pooled = rows[:, :places].reshape(len(rows), *(plan.grid if plan.native else [_side(manifest)] * 2), hidden)
    for axis, length in enumerate(reduction.shape, 1):
        pooled = _pooled(pooled, axis, length, reduction.method)
    rows = np.concatenate([pooled.reshape(len(rows), -1, hidden), rows[:, places:]], axis=1)
    return arrange(manifest, replace(plan, grid=reduction.shape) if plan.native else plan, rows)


def _pooled(rows: Array, axis: int, length: int, method: str) -> Array:
    """In the windows of PyTorch's adaptive pooling."""
    old, lines = rows.shape[axis], rows.swapaxes(0, axis)
    parts = (lines[index * old // length : -(-(index + 1) * old // length)] for index in range(length))
    return np.stack([part.mean(0) if method == "average" else part.max(0) for part in parts]).swapaxes(0, axis)


def _most_different(rows: Array, count: int) -> np.ndarray:
    """Each next row is the one least like any that is already kept, so that blank areas are the first to go."""
    rows = to_numpy(rows)
    directions = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    kept = [int((directions @ directions.mean(0)).argmin())]
    likeness = np.full(len(rows), -np.inf, np.float32)
    for _ in range(count - 1):
        np.maximum(likeness, directions @ directions[kept[-1]], out=likeness)
        likeness[kept[-1]] = np.inf
        kept.append(int(likeness.argmin()))
    return np.sort(kept)
