"""From a chat template's text to token ids, with one placeholder for each row of each image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from visionbridge.bundle.manifest import Layout, Text
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import ImageFeatures

Features = ImageFeatures | Sequence[ImageFeatures] | Sequence[Sequence[ImageFeatures]]
"""The images in the order of their placeholders: one flat list, or one list for each prompt."""
PaddingSide = Literal["left", "right"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """Each array is `[batch, length]`, int64."""

    input_ids: np.ndarray
    attention_mask: np.ndarray
    position_ids: np.ndarray


def flatten(features: Features) -> tuple[list[ImageFeatures], list[list[ImageFeatures]] | None]:
    """Every image in order, and each prompt's own if they were given that way."""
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


def expand(layout: Layout, rows: str, grid: tuple[int, int]) -> str:
    """One image's text. `rows` is the placeholder, repeated for the rows of one tile."""
    if grid == (0, 0):
        return layout.single.replace("{rows}", rows)
    parts = []
    for row in range(grid[0]):
        tile = layout.tile.replace("{row}", str(row + 1))
        parts += [*(tile.replace("{column}", str(column + 1)) for column in range(grid[1])), layout.row_end]
    return "".join([*parts, layout.overview]).replace("{rows}", rows)


class Prompter:
    def __init__(self, text: Text, tokenizer_file: Path) -> None:
        from tokenizers import Tokenizer

        self._text = text
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        # A saved tokenizer may carry the settings of its last use, and truncation would drop placeholders.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def __call__(
        self, texts: str | Sequence[str], features: Features, padding_side: PaddingSide, add_special_tokens: bool
    ) -> Prompt:
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise VisionBridgeError("A prompt must be a string, or a list of them, as a chat template gives it.")
        if padding_side not in ("left", "right"):
            raise VisionBridgeError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
        rows = [
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
            for text in self._expanded(texts, features)
        ]
        length = max(map(len, rows))
        ids = np.full((len(rows), length), self._text.pad_id, np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            span = slice(length - len(row), length) if padding_side == "left" else slice(len(row))
            ids[index, span], mask[index, span] = row, 1
        return Prompt(ids, mask, (mask.cumsum(1) - 1) * mask)

    def _expanded(self, texts: list[str], features: Features) -> list[str]:
        placeholder = self._text.placeholder
        images, groups = flatten(features)
        counts = [text.count(placeholder) for text in texts]
        if groups is not None and counts != (given := [len(group) for group in groups]):
            raise VisionBridgeError(f"The prompts have {counts} {placeholder} placeholders, but {given} images.")
        if sum(counts) != len(images):
            raise VisionBridgeError(
                f"The text has {sum(counts)} {placeholder} placeholders, but {len(images)} images were given."
            )
        remaining = iter(images)
        expanded = []
        for text in texts:
            first, *rest = text.split(placeholder)
            expanded.append(first + "".join(self._image_text(next(remaining)) + after for after in rest))
        return expanded

    def _image_text(self, image: ImageFeatures) -> str:
        rows_per_tile = len(image.embeddings) // (image.grid[0] * image.grid[1] + 1)
        return expand(self._text.layout, self._text.placeholder * rows_per_tile, image.grid)
