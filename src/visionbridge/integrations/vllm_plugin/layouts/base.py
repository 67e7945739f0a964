"""What the layouts share: vLLM's fields, and an image as the tower takes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from visionbridge.geometry.plans import Cut, PreprocessingPlan

Fields = Mapping[str, Any]
"""What vLLM passes to `embed_multimodal` for some images or videos. A field is a list where their shapes differ."""


class TiledImage(NamedTuple):
    plan: PreprocessingPlan
    """Only its cuts and its grid count, since vLLM has done the resizing."""
    tiles: Tensor
    """`[tiles, height, width, 3]`. Under a native rule they are merged patches."""


def as_tiles(pixels: Tensor) -> TiledImage:
    """`pixels` is `[tiles, 3, height, width]`."""
    tile = pixels.shape[3], pixels.shape[2]
    return TiledImage(PreprocessingPlan(tile, (Cut(len(pixels), 1),)), pixels.permute(0, 2, 3, 1))


def as_picture(patches: Tensor) -> TiledImage:
    """`patches` is `[rows, columns, height, width, 3]`."""
    rows, columns, height, width, _ = patches.shape
    plan = PreprocessingPlan((width, height), (Cut(rows, columns),), (rows, columns), native=True)
    return TiledImage(plan, patches.flatten(0, 1))


def as_pair(patches: Tensor) -> TiledImage:
    """`patches` is `[frames, rows, columns, height, width, 3]`, for frames that make one item."""
    plan = as_picture(patches[0]).plan
    return TiledImage(replace(plan, steps=plan.steps * len(patches), frames=len(patches)), patches.flatten(0, 2))


def cut(picture: Tensor, side: int) -> Tensor:
    """From `[3, height, width]` to squares of this side, `[rows, columns, side, side, 3]`."""
    return picture.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 2, 4, 0)


def merged(patches: Tensor, merge: int) -> Tensor:
    """From `[rows, columns, height, width, 3]` to the same for squares of `merge` x `merge` patches."""
    squares = patches.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).permute(0, 2, 1, 4, 3, 5, 6)
    return squares.flatten(4, 5).flatten(2, 3)
