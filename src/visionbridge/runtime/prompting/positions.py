"""What an LLM needs beside its ids. `slots`, `[batch, length]`, is true at each placeholder."""

from collections.abc import Sequence

import numpy as np

from visionbridge.bundle.text import Layout
from visionbridge.runtime.features import ImageFeatures


def position_ids(
    layout: Layout, slots: np.ndarray, mask: np.ndarray, images: Sequence[Sequence[ImageFeatures]]
) -> np.ndarray:
    if layout.positions == "flat":
        return (mask.cumsum(1) - 1 + layout.first_position) * mask
    # All of an image's embeddings start from one position, and the text goes on after its longer edge.
    steps, offsets = mask.copy(), np.zeros((3, *mask.shape), np.int64)
    for row, shown in enumerate(images):
        places = np.flatnonzero(slots[row])
        for image in shown:
            own, places = np.split(places, [len(image.embeddings)])
            offsets[1:, row, own] = np.divmod(np.arange(len(own)) if image.kept is None else image.kept, image.grid[1])
            steps[row, own] = 0
            steps[row, own[-1]] = max(image.grid)
    return (steps.cumsum(1) - steps + offsets + layout.first_position) * mask


def token_types(layout: Layout, slots: np.ndarray) -> np.ndarray | None:
    return None if layout.attention == "causal" else slots.astype(np.int64) * (layout.attention == "images")


def image_attention_mask(slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each token sees the last image before it, unless the end of a document lies between them."""
    places = np.arange(1, slots.shape[1] + 1)
    last_image = np.maximum.accumulate(slots * places, axis=1)
    last_end = np.maximum.accumulate(np.pad(ends * places, ((0, 0), (1, 0)))[:, :-1], axis=1)
    number = slots.cumsum(1) * (last_image > last_end)
    return (number[..., None] == np.arange(1, max(slots.sum(1).max(), 1) + 1)).astype(np.int64)
