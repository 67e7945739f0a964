"""From a chat template's text to token ids, with one placeholder for each embedding of each image."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from visionbridge.bundle.text import Layout, Text
from visionbridge.errors import ContextError, VisionBridgeError, shortened
from visionbridge.runtime.features import Features, ImageFeatures, flatten, images_by_prompt
from visionbridge.runtime.prompting.escaping import MARK, AddedToken, added_tokens, dropping_marks, unescape
from visionbridge.runtime.prompting.positions import image_attention_mask, position_ids, token_types
from visionbridge.runtime.prompting.slots import Slot
from visionbridge.runtime.prompting.video import video_text

PaddingSide = Literal["left", "right"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """A batch of tokenized prompts. Each array is `[batch, length]` and int64, unless it says otherwise."""

    input_ids: np.ndarray
    attention_mask: np.ndarray
    position_ids: np.ndarray
    """For an LLM with M-RoPE, `[3, batch, length]`: time, row and column. With XD-RoPE, `[4, batch, length]`."""
    token_type_ids: np.ndarray | None = None
    """For attention in both directions within each image (1) and frame (2), or within the whole prompt (0)."""
    image_attention_mask: np.ndarray | None = None
    """`[batch, length, images]`, for an LLM that reads images by cross-attention: which one each token sees."""
    slots: tuple[Slot, ...] = ()
    """What each image's place was made for, in order, which `stitch` checks."""


def open_tokenizer(file: bytes | str) -> Any:
    """From the contents of a `tokenizer.json`."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_str(file if isinstance(file, str) else file.decode())
    # A saved tokenizer may carry the settings of its last use, and truncation would drop placeholders.
    if hasattr(tokenizer, "compile"):  # tokenizers 1, which an installation without transformers gets
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def image_text(text: Text, image: ImageFeatures) -> str:
    """What replaces one image's or video's marker."""
    if image.is_video:
        if text.video is None:
            raise VisionBridgeError("These embeddings are a video's, and this bundle takes none.")
        frame_text = partial(_picture_text, text.layout, text.video.placeholder, image)
        return video_text(text.video, image, frame_text if text.video.as_image else None)
    return _picture_text(text.layout, text.placeholder, image, len(image.embeddings))


def _picture_text(layout: Layout, placeholder: str, image: ImageFeatures, count: int) -> str:
    """For an image, or one frame, that has `count` embeddings."""
    down, across = image.grid
    if layout.tile is None or not down:
        lines = [placeholder * across] * down if layout.line_break else [placeholder * count]
        return layout.single.replace("{rows}", layout.line_break.join(lines))
    in_tile = in_overview = count // (down * across + 1)
    if layout.uneven:
        in_tile, in_overview = image.tile_tokens, count - down * across * image.tile_tokens
        if in_tile < 1 or in_overview < 0:
            raise VisionBridgeError(
                f"This model's tiles differ in size from the whole image, and a tile_tokens of {in_tile} does not fit "
                f"{count} embeddings in {down} x {across} tiles. Keep the one that `encode` gave."
            )
    parts = [layout.grid_start]
    for row in range(down):
        tile = layout.tile.replace("{row}", str(row + 1))
        tiles = (
            tile.replace("{column}", str(column)).replace("{number}", str(row * across + column))
            for column in range(1, across + 1)
        )
        parts += [layout.row_separator if row else "", layout.tile_separator.join(tiles), layout.row_end]
    grid = "".join(parts).replace("{rows}", placeholder * in_tile)
    overview = layout.overview.replace("{rows}", placeholder * in_overview)
    return overview + grid if layout.overview_first else grid + overview


def _labelled_texts(text: Text, images: Sequence[ImageFeatures]) -> Iterator[str]:
    """What replaces each marker of one prompt. Its images and its videos are counted apart."""
    counts = [0, 0]
    for image in images:
        label = "" if image.is_video and not (text.video and text.video.as_image) else text.layout.label
        yield label.replace("{index}", str(counts[image.is_video])) + image_text(text, image)
        counts[image.is_video] += 1


def _split_at_markers(how: Text, text: str) -> list[str]:
    """The pieces of text, with the marker between each two."""
    if how.video is not None and how.video.wrapper:
        text = text.replace(how.video.wrapper, how.video.marker)
    markers = [how.image_marker, *([how.video.marker] if how.video else [])]
    return re.split(f"({'|'.join(map(re.escape, markers))})", text)


def marked_kinds(how: Text, text: str) -> list[str]:
    """`image` or `video`, for each marker in the text."""
    return ["image" if marker == how.image_marker else "video" for marker in _split_at_markers(how, text)[1::2]]


def lacks_first_token(how: Text, text: str) -> bool:
    """False if a chat template has already written the tokenizer's first token, as Gemma's and Llama's do."""
    first = how.special_tokens.get("bos_token")
    return not (
        first and (text.replace(how.image_marker, "") if how.layout.place == "front" else text).startswith(first)
    )


def _question(text: str, how: Text) -> str:
    first = how.special_tokens.get("bos_token", "")
    return unescape(text).replace(how.image_marker, "").strip().removeprefix(first).strip()


class Prompter:
    def __init__(self, text: Text, tokenizer_file: bytes) -> None:
        self._text, self._file, self.layout = text, tokenizer_file, text.layout

    @cached_property
    def tokenizer(self) -> Any:
        return open_tokenizer(self._file)

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        return added_tokens(self._file)

    def inner_ids(self, placeholder_id: int, image: ImageFeatures) -> list[int]:
        """An image's ids from its first placeholder to its last, with this id for those."""
        ids = np.array(self.encode(self._with_single_fences(image_text(self._text, image)), False))
        places = np.flatnonzero(np.isin(ids, self._text.placeholder_ids))
        return (
            list(np.where(ids == self._text.placeholder_id, placeholder_id, ids)[places[0] : places[-1] + 1].tolist())
            if places.size
            else []
        )

    def __call__(
        self, texts: str | Sequence[str], features: Features, padding_side: PaddingSide, add_special_tokens: bool | None
    ) -> Prompt:
        texts, text = [texts] if isinstance(texts, str) else list(texts), self._text
        if not texts or not all(isinstance(one, str) for one in texts):
            raise VisionBridgeError("A prompt must be a string, or a list of them, as a chat template gives it.")
        if padding_side not in ("left", "right"):
            raise VisionBridgeError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
        required = None if text.layout.place == "front" else text.image_marker
        groups = images_by_prompt(features, [len(marked_kinds(text, one)) for one in texts], required)
        rows = [self._ids(one, images, add_special_tokens) for one, images in zip(texts, groups, strict=True)]
        length = max(map(len, rows))
        ids = np.full((len(rows), length), text.pad_id, np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            span = slice(length - len(row), length) if padding_side == "left" else slice(len(row))
            ids[index, span], mask[index, span] = row, 1
        slots = np.isin(ids, text.placeholder_ids)
        seen = None
        if text.layout.place == "cross_attention":
            seen = image_attention_mask(slots, ids == self.tokenizer.token_to_id(text.special_tokens["eos_token"]))
        positions, types = position_ids(text, slots, mask, groups), token_types(text, ids)
        places = tuple(Slot.of(image, text.layout) for group in groups for image in group)
        return Prompt(ids, mask, positions, types, seen, places)

    def _ids(self, text: str, images: list[ImageFeatures], add_special_tokens: bool | None) -> np.ndarray:
        layout, pieces = self._text.layout, _split_at_markers(self._text, text)[::2]
        for index, (kind, image) in enumerate(zip(marked_kinds(self._text, text), images, strict=False)):
            if (kind == "video") != image.is_video:
                raise VisionBridgeError(f"Marker {index} is for {kind}s, and was given the other kind of embeddings.")
        if add_special_tokens is None:
            add_special_tokens = lacks_first_token(self._text, text)
        if self._text.marker and any(self._text.placeholder in piece for piece in pieces):
            raise VisionBridgeError(f"Write {self._text.marker} for an image, not {self._text.placeholder}.")
        for image in images:
            if image.prompt is not None and _question(image.prompt, self._text) != _question(text, self._text):
                raise VisionBridgeError(
                    f"The image was encoded for the prompt {shortened(image.prompt)}, and its embeddings depend on it. "
                    "Encode it again for this one."
                )
        front = []
        if layout.place == "front":
            front = [self._text.placeholder_id] * sum(len(image.embeddings) for image in images)
            pieces, images = ["".join(pieces)], []
        if layout.spacing == "trimmed":
            pieces = [piece.strip(" ") for piece in pieces]
        elif layout.spacing == "one_line":
            pieces = [piece.strip().replace("_", " ").replace("\n", " ") for piece in pieces]
        pieces[-1] = layout.after_images + pieces[-1] + layout.end
        shown = [layout.start * add_special_tokens, *_labelled_texts(self._text, images)]
        text = "".join(image + piece for image, piece in zip(shown, pieces, strict=True))
        text = self._with_single_fences(text)
        if layout.spacing == "after_fence":
            text = re.sub(rf"(?<={re.escape(layout.fence)})(?=[^\s<])", " ", text)
        automatic = add_special_tokens and not (layout.start or layout.after_images)
        return np.concatenate([np.array(front, np.int64), self._encode_runs(text, automatic)])

    def _encode_runs(self, text: str, add_special_tokens: bool) -> np.ndarray:
        """As `encode`, but far faster: each run of placeholders is tokenized as one, and repeated afterwards."""
        how, lengths = self._text, list[int]()

        def collapse(run: re.Match[str]) -> str:
            lengths.append(len(run[0]) // len(placeholder := run[run.lastindex or 0]))
            return placeholder

        placeholders = dict.fromkeys([how.placeholder, (how.video or how).placeholder])
        short = re.sub("|".join(f"({re.escape(placeholder)})++" for placeholder in placeholders), collapse, text)
        ids = np.array(self.encode(short, add_special_tokens), np.int64)
        if np.count_nonzero(is_run := np.isin(ids, how.placeholder_ids)) != len(
            lengths
        ):  # one merged with its neighbour
            return np.array(self.encode(text, add_special_tokens), np.int64)
        repeats = np.ones(len(ids), np.int64)
        repeats[is_run] = lengths
        return ids.repeat(repeats)

    def _with_single_fences(self, text: str) -> str:
        return text.replace(self._text.layout.fence * 2, self._text.layout.fence)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizers = self._for_escaped_text if MARK in text else [self.tokenizer]
        found = [list(map(int, one.encode(text, add_special_tokens=add_special_tokens).ids)) for one in tokenizers]
        if len(found) == 1:
            return found[0]
        (usual, cut), added = found, {token.id for token in self.added_tokens}
        return usual if [id for id in usual if id in added] == [id for id in cut if id in added] else cut

    @cached_property
    def _for_escaped_text(self) -> list[Any]:
        return list(map(open_tokenizer, dropping_marks(self._file)))


def check_context(text: Text, prompt: Prompt, features: Features, context: int | None) -> None:
    lengths = prompt.attention_mask.sum(1)
    if context is None or lengths.max() < context:
        return
    budgets, images = [], iter(flatten(features)[0])
    for length, slots in zip(lengths, np.isin(prompt.input_ids, text.placeholder_ids).sum(1), strict=True):
        counts: list[int] = []
        while text.layout.place != "cross_attention" and sum(counts) < slots and (image := next(images, None)):
            counts.append(len(image.embeddings))
        if length >= context:
            room = context - 1 - (length - sum(counts))
            # The largest that fits, where an image that is already under it keeps its embeddings.
            budgets.append(bisect_right(range(1, context), room, key=lambda n: sum(min(n, own) for own in counts)))
    fix = f"Encode the images with max_tokens={min(budgets)} or less" if min(budgets) else "Shorten the text"
    raise ContextError(
        f"The prompt has {lengths.max()} tokens with its images, and the LLM's context is {context}. {fix}."
    )
