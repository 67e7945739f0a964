"""Resampling weights, in the fixed-point form that cykooz.resizer and torchvision use."""

from typing import NamedTuple

import numpy as np

from visionbridge.geometry.plans import Filter, Span

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


class Taps(NamedTuple):
    table: np.ndarray
    """`[1 + taps, kept]`, int32: each output pixel's first source pixel, and then its weights."""
    bits: int
    """A weight of 1 is `1 << bits`."""


def _kernel(filter: Filter, distance: np.ndarray) -> np.ndarray:
    x = np.abs(distance)
    if filter == "bilinear":
        values = 1 - x
    elif filter == "bicubic":
        values = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    else:
        values = np.sinc(x) * np.sinc(x / 3)
    return np.where(x < _RADII[filter], values, 0)


def make_taps(length: int, span: Span, filter: Filter) -> Taps:
    if span.computed != span:
        table, bits = make_taps(length, span.computed, filter)
        return Taps(table[:, span.start : span.start + span.kept], bits)
    scale = length / span.length
    stretch = max(scale, 1.0)
    radius = _RADII[filter] * stretch
    count = min(int(np.ceil(2 * radius)), length)
    centres = (np.arange(span.start, span.start + span.kept) + 0.5) * scale
    # Moved inwards at the edges, so that every tap is inside the image and the kernel needs no bounds.
    first = np.clip(np.floor(centres - radius + 0.5), 0, length - count)
    weights = _kernel(filter, (first + np.arange(count)[:, None] + 0.5 - centres) / stretch)
    weights /= weights.sum(0)
    # As many bits as leave the largest weight inside int16.
    bits = next((bits for bits in range(21) if round(weights.max() * 2 ** (bits + 1)) >= 2**15), 21)
    fixed = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return Taps(np.vstack([first, fixed]).astype(np.int32), bits)
