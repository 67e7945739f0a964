"""Checks that each image goes where the prompt made room for it, and that this bundle's tower made it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from visionbridge.bundle.text import Layout
from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.runtime.features import ImageFeatures

_REMEDY = "Pass the images in the order that `prompt` had them."


class Slot(NamedTuple):
    """All that a prompt's ids and positions take from one image. Any image that has the same fits its place."""

    tokens: int
    grid: tuple[int, int] | None
    kept: tuple[int, ...] | None
    prompt: str | None
    times: tuple[float | None, ...] | None = None
    """A video's duration, rate and timestamps."""
    tile_tokens: int = 0

    @classmethod
    def of(cls, image: ImageFeatures, layout: Layout) -> "Slot":
        is_placed = layout.positions != "flat"
        grid = (image.grid[0], image.grid[1]) if is_placed or layout.tile or layout.line_break else None
        kept = tuple(image.kept.tolist()) if is_placed and image.kept is not None else None
        times = None if image.timestamps is None else (image.duration, image.rate, *image.timestamps.tolist())
        return cls(len(image.embeddings), grid, kept, image.prompt, times, image.tile_tokens if layout.uneven else 0)

    def __str__(self) -> str:
        grid = f" in a grid of {self.grid[0]} x {self.grid[1]}" if self.grid and self.grid[0] else ""
        grid += f" tiles of {self.tile_tokens}" if self.tile_tokens else ""
        frames = "" if self.times is None else f" for the frames at {shortened(self.times[2:])} s"
        question = "" if self.prompt is None else f" for the question {shortened(self.prompt)}"
        return f"{self.tokens} {'selected ' * (self.kept is not None)}tokens{grid}{question}{frames}"


def check_tower(images: Iterable[ImageFeatures], tower: str) -> None:
    for index, image in enumerate(images):
        if image.tower is not None and image.tower != tower:
            raise VisionBridgeError(
                f"Image {index} was encoded by another tower than this bundle's ({image.tower[:8]}, and not "
                f"{tower[:8]}). Encode it with this bundle or, if that tower does suit this LLM, clear its `tower`."
            )


def check_slots(slots: Sequence[Slot], images: Sequence[ImageFeatures], layout: Layout) -> None:
    """Against what `prompt` recorded."""
    for index, (slot, image) in enumerate(zip(slots, images, strict=False)):
        if (given := Slot.of(image, layout)) != slot:
            raise VisionBridgeError(f"Image {index} has {given}, but its place was made for {slot}. {_REMEDY}")


def check_ids(
    ids: np.ndarray, is_slot: np.ndarray, images: Sequence[ImageFeatures], ids_of: Callable[[ImageFeatures], list[int]]
) -> None:
    """Against bare ids: an image's placeholders must follow one another, or have its own layout's tokens between them.

    `ids_of` gives an image's ids from its first placeholder to its last.
    """
    flat, places, start = ids.ravel(), np.flatnonzero(is_slot), 0
    for index, image in enumerate(images):
        own, start = places[start : start + len(image.embeddings)], start + len(image.embeddings)
        if own.size and own[-1] - own[0] >= own.size and flat[own[0] : own[-1] + 1].tolist() != ids_of(image):
            raise VisionBridgeError(
                f"Image {index} does not fit its place in the ids, and would run past it. {_REMEDY}"
            )
