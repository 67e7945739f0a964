"""Resamples one axis of an image on the CPU, to the same pixels with or without cykooz.resizer.

That library is several times faster, but has no wheel for Linux on Arm. Pillow's own resizing is no stand-in: it rounds
its weights differently, and a trained tower notices.
"""

import math
import os
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from visionbridge.geometry.plans import Filter, Span
from visionbridge.runtime.media.filters import make_taps

_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_WORTH_THREADS = 2**21  # pixels
_BLOCK, _BLOCK_VALUES = 32, 2**16


@cache
def _pool(process: int, threads: int) -> Any:
    """One pool for each process, since threads do not survive a fork."""
    return resizer.ResizerThreadPool(min(threads, 8))


def with_resizer(image: Image.Image, span: Span, axis: int, filter: Filter, threads: int) -> Image.Image:
    """Along the width if `axis` is 0, and the height if it is 1."""
    # One axis a call: given both, the resizer goes vertically first, which moves pixels by up to 51 levels.
    length = image.size[axis]
    scale = length / span.length
    start, extent = (0, length) if span.kept == span.length else (span.start * scale, span.kept * scale)
    extent = min(extent, length - start)
    if axis == 0:
        size, box = (span.kept, image.height), resizer.CropBox(start, 0, extent, image.height)
    else:
        size, box = (image.width, span.kept), resizer.CropBox(0, start, image.width, extent)
    resized = Image.new("RGB", size, None)
    algorithm = resizer.ResizeAlg.convolution(getattr(resizer.FilterType, _FILTERS[filter]))
    pool = _pool(os.getpid(), threads) if max(math.prod(image.size), math.prod(size)) >= _WORTH_THREADS else None
    resizer.Resizer().resize_pil(image, resized, resizer.ResizeOptions(algorithm, crop_box=box, thread_pool=pool))
    return resized


def with_numpy(image: Image.Image, span: Span, axis: int, filter: Filter, threads: int) -> Image.Image:
    """The same, as a matrix product for each block of outputs. In float64, the fixed-point sums are exact."""
    table, bits = make_taps(image.size[axis], span, filter)
    firsts, weights = table[0], table[1:].T / 2**bits
    source = np.asarray(image)
    result = np.empty((image.height, span.kept, 3) if axis == 0 else (span.kept, image.width, 3), np.uint8)
    # With the resampled axis first.
    source, target = (array.swapaxes(0, 1 - axis) for array in (source, result))
    taps = weights.shape[1]
    block = max(min(_BLOCK, _BLOCK_VALUES // taps), 1)
    for start in range(0, span.kept, block):
        outputs = slice(start, start + block)
        offsets, low = firsts[outputs] - firsts[start], firsts[start]
        matrix = np.zeros((len(offsets), offsets[-1] + taps))
        np.put_along_axis(matrix, offsets[:, None] + np.arange(taps), weights[outputs], axis=1)
        step = max(_BLOCK_VALUES // (3 * max(matrix.shape)), 1)  # lines that stay in the processor's cache
        for line in range(0, source.shape[1], step):
            part = source[low : low + matrix.shape[1], line : line + step].astype(np.float64, order="C")
            sums = matrix @ part.reshape(len(part), -1) + 0.5
            target[outputs, line : line + step] = sums.clip(0, 255).reshape(len(matrix), -1, 3)
    return Image.fromarray(result)


try:
    import cykooz_resizer as resizer

    resample = with_resizer
except ModuleNotFoundError:
    resample = with_numpy
