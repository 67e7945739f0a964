"""Follows a plan: on the CPU, or wherever a set of `Tools` works."""

import math
import os
from functools import cache
from typing import Any, Protocol

import numpy as np
from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer, ResizerThreadPool
from PIL import Image

from visionbridge.bundle.rules import Filter
from visionbridge.environment import cores
from visionbridge.runtime.features import Array
from visionbridge.runtime.geometry.plans import Pad, Plan, Resize, Restart, Span

_FILTERS = {"bilinear": FilterType.bilinear, "bicubic": FilterType.catmull_rom, "lanczos": FilterType.lanczos3}
_WORTH_THREADS = 2**21  # pixels


class Tools(Protocol):
    """The steps of a plan, for one kind of image."""

    def resample(self, image: Any, span: Span, axis: int, filter: Filter) -> Any:
        """Along the width if `axis` is 0, and the height if it is 1."""

    def pad(self, image: Any, step: Pad) -> Any: ...

    def crop(self, image: Any, box: tuple[int, int, int, int]) -> Any: ...

    def pixels(self, image: Any) -> Array:
        """`[height, width, 3]`, uint8."""


def follow(plan: Plan, image: Any, tools: Tools, tiles: Array) -> None:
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
            grid = tools.pixels(image).reshape(step.rows, height, step.columns, width * 3).swapaxes(1, 2)
            tiles[done : done + step.rows * step.columns].reshape(grid.shape)[...] = grid
            done += step.rows * step.columns


def make_tiles(image: Image.Image, plan: Plan) -> np.ndarray:
    """On the CPU: an RGB image in, `[tiles, height, width, 3]` uint8 out."""
    tiles = np.empty(plan.shape, np.uint8)
    follow(plan, image, _HostTools(), tiles)
    return tiles


@cache
def _threads(process: int) -> ResizerThreadPool:
    """One pool for each process, since threads do not survive a fork."""
    return ResizerThreadPool(min(cores(), 8))


class _HostTools:
    def resample(self, image: Image.Image, span: Span, axis: int, filter: Filter) -> Image.Image:
        if (whole := span.computed) != span:
            image, end = self.resample(image, whole, axis, filter), span.start + span.kept
            return image.crop((span.start, 0, end, image.height) if axis == 0 else (0, span.start, image.width, end))
        # One axis a call: given both, the resizer goes vertically first, which moves pixels by up to 51 levels.
        length = image.size[axis]
        if length == span.length == span.kept:
            return image
        scale = length / span.length
        start, extent = (0, length) if span.kept == span.length else (span.start * scale, span.kept * scale)
        extent = min(extent, length - start)
        if axis == 0:
            size, box = (span.kept, image.height), CropBox(start, 0, extent, image.height)
        else:
            size, box = (image.width, span.kept), CropBox(0, start, image.width, extent)
        resized = Image.new("RGB", size, None)
        algorithm = ResizeAlg.convolution(_FILTERS[filter])
        threads = _threads(os.getpid()) if max(math.prod(image.size), math.prod(size)) >= _WORTH_THREADS else None
        Resizer().resize_pil(image, resized, ResizeOptions(algorithm, crop_box=box, thread_pool=threads))
        return resized

    def pad(self, image: Image.Image, step: Pad) -> Image.Image:
        padded = Image.new("RGB", step.size, step.fill)
        padded.paste(image, (step.left, step.top))
        return padded

    def crop(self, image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
        return image.crop(box)

    def pixels(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image)
