"""What `Encoder.encode` returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from visionbridge.errors import VisionBridgeError

Array = np.ndarray
"""A numpy array or, on a GPU, a CuPy array, which has the same interface."""


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """One image's or video's embeddings, and what a prompt needs to know about them."""

    embeddings: Array
    """`[tokens, hidden]`, float32. The caller owns it: nothing else reads or overwrites it."""
    grid: tuple[int, int] = (0, 0)
    """The rows and columns of tiles before the last, which is the whole image, or (0, 0) if it was not split. For a
    tower that gives a token for each merged patch, the rows and columns of tokens."""
    deepstack: Array | None = None
    """`[layers, tokens, hidden]`, which the LLM adds to its hidden states after its first layers."""
    kept: np.ndarray | None = None
    """If tokens were selected from a grid of them, the index that each had."""
    prompt: str | None = None
    """The question that the embeddings were made for, by a tower that reads it."""
    tower: str | None = None
    """Identifies the weights that made it, in any precision. None if that is not known, and then it is not checked."""
    timestamps: np.ndarray | None = None
    """For a video, the second at which each of the frames that were taken is shown. `grid` is then one frame's."""
    duration: float | None = None
    """The whole video's length, in seconds."""
    rate: float | None = None
    """The frames that were taken for each second."""
    tile_tokens: int = 0
    """If the tiles differ in size from the whole image, the embeddings in each of them. `grid` then counts tiles."""

    @property
    def is_video(self) -> bool:
        return self.timestamps is not None

    @property
    def nbytes(self) -> int:
        return int(self.embeddings.nbytes + (0 if self.deepstack is None else self.deepstack.nbytes))

    def copied(self, copy: Callable[[Array], Array]) -> "ImageFeatures":
        deepstack = None if self.deepstack is None else copy(self.deepstack)
        kept = None if self.kept is None else self.kept.copy()
        return replace(self, embeddings=copy(self.embeddings), deepstack=deepstack, kept=kept)


Features = ImageFeatures | Sequence[ImageFeatures] | Sequence[Sequence[ImageFeatures]] | np.ndarray
"""The images in the order of their markers: one flat list, or one list for each prompt. Or what `project` gives."""


def flatten(features: Features) -> tuple[list[ImageFeatures], list[list[ImageFeatures]] | None]:
    """Every image in order, and each prompt's own if they were given that way."""
    if getattr(features, "ndim", None) == 3:
        return [ImageFeatures(item) for item in cast(Array, features)], None
    items = [features] if isinstance(features, ImageFeatures) else list(features)
    groups = [list(item) for item in items if isinstance(item, list | tuple)]
    nested = bool(groups) and len(groups) == len(items)
    flat: Iterable[object] = [image for group in groups for image in group] if nested else items
    images = []
    for image in flat:
        if not isinstance(image, ImageFeatures):
            raise VisionBridgeError(f"Features must be what `encode` returns, and one is a {type(image).__name__}.")
        images.append(image)
    return images, groups if nested else None


def images_by_prompt(features: Features, counts: list[int], marker: str | None) -> list[list[ImageFeatures]]:
    """The images of each prompt, from how many markers each has. With no `marker`, prompts need not have any."""
    images, groups = flatten(features)
    if marker is None and not any(counts):
        if groups is not None and len(groups) == len(counts):
            return groups
        if groups is not None or not (len(counts) == 1 or len(images) in (0, len(counts))):
            raise VisionBridgeError(
                f"There are {len(counts)} prompts and {len(images)} images. Give one list of images for each prompt."
            )
        counts = [len(images) // len(counts)] * len(counts)
    name = marker or "image"
    if groups is not None and counts != (given := [len(group) for group in groups]):
        raise VisionBridgeError(f"The prompts have {counts} {name} placeholders, but {given} images.")
    if sum(counts) != len(images):
        raise VisionBridgeError(f"The text has {sum(counts)} {name} placeholders, but {len(images)} images were given.")
    remaining = iter(images)
    return [[next(remaining) for _ in range(count)] for count in counts]
