"""A few frames of a clip, which bound the time and memory of a check. An item is a frame, or a pair of frames."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.video_requests import VideoRequest

_EXCERPT_ITEMS = 3


def spread(total: int, most: int) -> np.ndarray:
    """The numbers of at most `most` items, evenly from the first to the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int)


def frames_of_items(indices: np.ndarray, frames_in_item: int, items: np.ndarray) -> np.ndarray:
    return indices[np.isin(np.arange(len(indices)) // frames_in_item, items)]


def excerpts(request: VideoRequest) -> Iterator[VideoRequest]:
    """First the items at the start, middle and end, and then the others, a few at a time.

    Each keeps the size, the pairs and the times that its frames have in the whole clip.
    """
    first = spread(request.items, _EXCERPT_ITEMS)
    rest = np.setdiff1d(np.arange(request.items), first)
    for items in first, *(rest[start : start + _EXCERPT_ITEMS] for start in range(0, len(rest), _EXCERPT_ITEMS)):
        indices = frames_of_items(request.indices, geometry_of(request.manifest).frames_in_item, items)
        yield replace(request, indices=indices)
