"""What an LLM needs beside its ids. `slots`, `[batch, length]`, is true at each placeholder."""

from collections.abc import Sequence

import numpy as np

from visionbridge.bundle.text import Text, VideoLayout
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.prompting.video import item_seconds


def position_ids(
    text: Text, slots: np.ndarray, mask: np.ndarray, images: Sequence[Sequence[ImageFeatures]]
) -> np.ndarray:
    layout = text.layout
    if layout.positions == "flat":
        return (mask.cumsum(1) - 1 + layout.first_position) * mask
    if layout.positions == "xdrope":
        return _within_images(mask.cumsum(1) - 1 + layout.first_position, slots, images) * mask
    # All of a span's embeddings start from one position, and the text goes on after its longest axis.
    steps, offsets = mask.copy(), np.zeros((3, *mask.shape), np.int64)
    for row, shown in enumerate(images):
        places, start = np.flatnonzero(slots[row]), 0
        for image in shown:
            for span in _spans(text.video, image):
                own, start = places[start : start + span.shape[1]], start + span.shape[1]
                offsets[:, row, own], steps[row, own] = span, 0
                steps[row, own[-1]] = max(*image.grid, span[0, -1] + 1)
    return (steps.cumsum(1) - steps + offsets + layout.first_position) * mask


def _within_images(flat: np.ndarray, slots: np.ndarray, images: Sequence[Sequence[ImageFeatures]]) -> np.ndarray:
    """Four axes that are all flat, except that in an image's lines the last three are column, row and image."""
    positions = np.stack([flat] * 4)
    for row, shown in enumerate(images):
        places, start = np.flatnonzero(slots[row]), 0
        for number, image in enumerate(shown):
            own, start = places[start : start + len(image.embeddings)][1:-1], start + len(image.embeddings)
            if len(own) != image.grid[0] * (image.grid[1] + 1):
                raise VisionBridgeError(f"The grid of image {number} does not hold its embeddings.")
            lines, columns = np.divmod(np.arange(len(own)), image.grid[1] + 1)
            positions[1:, row, own] = columns, lines, np.full_like(lines, number)
    return positions


def _spans(video: VideoLayout | None, image: ImageFeatures) -> list[np.ndarray]:
    """The time, row and column of each embedding, `[3, tokens]`, for each run of them that is placed together."""
    indices = np.arange(len(image.embeddings)) if image.kept is None else image.kept
    if video is None or image.timestamps is None:
        return [np.stack([np.zeros_like(indices), *np.divmod(indices, image.grid[1])])]
    items, within = np.divmod(indices, image.grid[0] * image.grid[1])
    times = items.astype(np.float32) * (video.time != "separate")
    if video.time == "seconds":
        step, scale = item_seconds(video, image), np.float32(video.positions_per_second)
        times = times * step * scale if video.seconds_first else times * (step * scale)
    span = np.stack([times.astype(np.int64), *np.divmod(within, image.grid[1])])
    return np.split(span, items[-1] + 1 if video.time == "separate" else 1, axis=1)


def token_types(text: Text, ids: np.ndarray) -> np.ndarray | None:
    if text.layout.attention == "causal":
        return None
    image, video = text.placeholder_ids
    return np.where(ids == image, 1, 2 * (ids == video)).astype(np.int64) * (text.layout.attention == "images")


def image_attention_mask(slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each token sees the last image before it, unless the end of a document lies between them."""
    places = np.arange(1, slots.shape[1] + 1)
    last_image = np.maximum.accumulate(slots * places, axis=1)
    last_end = np.maximum.accumulate(np.pad(ends * places, ((0, 0), (1, 0)))[:, :-1], axis=1)
    number = slots.cumsum(1) * (last_image > last_end)
    return (number[..., None] == np.arange(1, max(slots.sum(1).max(), 1) + 1)).astype(np.int64)
