"""Follows a plan: on the CPU, or wherever a set of `Tools` works."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from visionbridge.environment import choose_threads
from visionbridge.geometry.plans import Filter, Pad, PreprocessingPlan, Resize, Restart, Span
from visionbridge.runtime.features import Array
from visionbridge.runtime.media import resampling
from visionbridge.runtime.media.pixel_limit import allowing


class Tools(Protocol):
    """The steps of a plan, for one kind of image."""

    def resample(self, image: Any, span: Span, axis: int, filter: Filter) -> Any:
        """Along the width if `axis` is 0, and the height if it is 1."""

    def pad(self, image: Any, step: Pad) -> Any: ...

    def crop(self, image: Any, box: tuple[int, int, int, int]) -> Any: ...

    def pixels(self, image: Any) -> Array:
        """`[height, width, 3]`, uint8."""


def follow(plan: PreprocessingPlan, image: Any, tools: Tools, tiles: Array) -> None:
    """Fill `tiles`, `[plan.tiles, height, width, 3]`."""
    done, (width, height), given = 0, plan.tile, image
    for step in plan.steps:
        if isinstance(step, Resize):
            image = tools.resample(tools.resample(image, step.x, 0, step.filter), step.y, 1, step.filter)
        elif isinstance(step, Pad):
            image = tools.pad(image, step)
        elif isinstance(step, Restart):
            image = given if step.box is None else tools.crop(given, step.box)
        else:
            grid = tools.pixels(image).reshape(step.down, step.rows, height, step.across, step.columns, width * 3)
            grid, count = grid.transpose(0, 3, 1, 4, 2, 5), step.down * step.across * step.rows * step.columns
            tiles[done : done + count].reshape(grid.shape)[...] = grid
            done += count


def make_tiles(image: Image.Image, plan: PreprocessingPlan, threads: int | None = None) -> np.ndarray:
    """On the CPU: an RGB image in, `[tiles, height, width, 3]` uint8 out."""
    tiles = np.empty(plan.shape, np.uint8)
    follow(plan, image, _HostTools(choose_threads(threads)), tiles)
    return tiles


@dataclass(frozen=True)
class _HostTools:
    threads: int

    def resample(self, image: Image.Image, span: Span, axis: int, filter: Filter) -> Image.Image:
        if (whole := span.computed) != span:
            image, end = self.resample(image, whole, axis, filter), span.start + span.kept
            box = (span.start, 0, end, image.height) if axis == 0 else (0, span.start, image.width, end)
            return self.crop(image, box)
        if image.size[axis] == span.length == span.kept:
            return image
        return resampling.resample(image, span, axis, filter, self.threads)

    def pad(self, image: Image.Image, step: Pad) -> Image.Image:
        padded = Image.new("RGB", step.size, step.fill)
        padded.paste(image, (step.left, step.top))
        return padded

    def crop(self, image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
        with allowing((box[2] - box[0]) * (box[3] - box[1])):
            return image.crop(box)

    def pixels(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image)
