"""Puts images' embeddings in place of their placeholders in an LLM's embeddings, for numpy, CuPy and torch alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.bundle.text import EndToken
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.arrays import embeddings_like, is_torch, like, to_numpy, zeros_like
from visionbridge.runtime.features import Array, Features, ImageFeatures, flatten, images_by_prompt
from visionbridge.runtime.prompting.prompts import Prompt, Prompter
from visionbridge.runtime.prompting.slots import check_ids, check_slots, check_tower

TokenIds = ArrayLike
"""`[batch, length]` or `[length]` integers, in numpy, CuPy, torch or lists."""
# Tables of unrelated models score near 0, and a 4-bit copy of the right one near 0.99.
_SAME_LLM_COSINE = 0.9


@dataclass(frozen=True)
class Stitcher:
    placeholder_id: int
    place: str
    tower: str
    sample: EmbeddingSample | None = None
    scale: float = 1.0
    prompter: Prompter | None = None
    video_id: int | None = None
    end_token: EndToken | None = None

    def stitch(self, prompt: Prompt | TokenIds, features: Features, embed: Any, check_llm: bool) -> Any:
        """`[batch, length]` or `[length]` ids in; the same with a hidden axis out."""
        given = prompt.input_ids if isinstance(prompt, Prompt) else prompt
        ids = _ids_of(prompt)
        if self.place == "cross_attention":
            self._groups(ids, features)
            images, slots = [], np.zeros(ids.shape, bool)
        else:
            if self.place == "front" and not isinstance(prompt, Prompt) and self.placeholder_id not in ids:
                ids = self._with_room(ids, features)
            slots = self._slots(ids)
            images = self._placed(prompt, ids, features)

        ends = np.isin(ids, [self.end_token.id] if self.end_token else [])
        # These tokens may lie beyond the LLM's table, and their embeddings are overwritten anyway.
        embeddings = _look_up(embed, np.where(slots | ends, 0, ids).astype(np.int64), given)
        for image in images:
            if (width := image.embeddings.shape[-1]) != embeddings.shape[-1]:
                raise VisionBridgeError(
                    f"The image's embeddings are {width} wide, but the LLM's hidden size is {embeddings.shape[-1]}."
                )
        if self.sample is not None and (check_llm or self.scale != 1):
            found = _look_up(embed, self.sample.ids[None], given)[0]
            rows = to_numpy(found.detach().float() if is_torch(found) else found).astype(np.float32)
            if check_llm:
                _check_same_llm(self.sample.rows, rows)
            # The LLM's own embedding layer applies the scale, and its bare table does not. Their size says which.
            if self.scale != 1 and np.linalg.norm(rows) < np.linalg.norm(self.sample.rows) * self.scale**0.5:
                embeddings = embeddings * embeddings_like(np.full(1, self.scale, np.float32), embeddings)
        if self.end_token is not None:
            end = np.array(self.end_token.embedding, np.float32)
            embeddings = _scattered(embeddings, ends, [np.tile(end, (int(ends.sum()), 1))])
        return _scattered(embeddings, slots, [image.embeddings for image in images])

    def deepstack_rows(self, prompt: Prompt | TokenIds, features: Features, layers: int, model: Any) -> Any:
        slots = self._slots(ids := _ids_of(prompt))
        stacks = [image.deepstack for image in self._placed(prompt, ids, features)]
        if any(stack is None or len(stack) != layers for stack in stacks):
            raise VisionBridgeError(
                f"This model needs DeepStack embeddings for {layers} layers, and an image lacks them."
            )
        parts = [stack[layer] for layer in range(layers) for stack in stacks if stack is not None]
        shape = layers, *slots.shape
        return _scattered(zeros_like(model, (*shape, model.shape[-1])), np.broadcast_to(slots, shape), parts)

    def cross_attention_rows(
        self, prompt: Prompt | TokenIds, features: Features, shape: tuple[int, int], model: Any
    ) -> Any:
        groups = self._groups(_ids_of(prompt), features)
        padded = zeros_like(model, (len(groups), max(1, *map(len, groups)), *shape))
        for row, group in enumerate(groups):
            for index, image in enumerate(group):
                padded[row, index] = embeddings_like(image.embeddings, padded)
        return padded

    def _placed(self, prompt: Prompt | TokenIds, ids: np.ndarray, features: Features) -> list[ImageFeatures]:
        """The images in order, once each is known to fit its own place."""
        images, prompter = _checked(is_slot := self._slots(ids), features), self.prompter
        check_tower(images, self.tower)
        recorded = prompt.slots if isinstance(prompt, Prompt) else ()
        if prompter and sum(slot.tokens for slot in recorded) == is_slot.sum():  # false if the caller cut the batch
            check_slots(recorded, images, prompter.layout)
        else:
            check_ids(
                ids, is_slot, images, partial(prompter.inner_ids, self.placeholder_id) if prompter else lambda _: []
            )
            if self.video_id is not None:
                kinds = [self.video_id if image.is_video else self.placeholder_id for image in images]
                if not np.array_equal(ids[is_slot], np.repeat(kinds, [len(image.embeddings) for image in images])):
                    raise VisionBridgeError("The ids have an image's placeholders where a video is, or the reverse.")
        return images

    def _slots(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, [self.placeholder_id, self.placeholder_id if self.video_id is None else self.video_id])

    def _groups(self, ids: np.ndarray, features: Features) -> list[list[ImageFeatures]]:
        groups = images_by_prompt(features, (np.atleast_2d(ids) == self.placeholder_id).sum(1).tolist(), "image")
        check_tower((image for group in groups for image in group), self.tower)
        return groups

    def _with_room(self, ids: np.ndarray, features: Features) -> np.ndarray:
        groups = images_by_prompt(features, [0] * len(np.atleast_2d(ids)), None)
        counts = sorted({sum(len(image.embeddings) for image in group) for group in groups})
        if len(counts) > 1:
            raise VisionBridgeError(
                f"The prompts' images have {counts} embeddings, so they must be padded: use `prompt`."
            )
        room = np.full((*ids.shape[:-1], counts[0]), self.placeholder_id)
        return np.concatenate([room, ids.astype(np.int64)], axis=-1)


def _ids_of(prompt: Prompt | TokenIds) -> np.ndarray:
    try:
        ids = to_numpy(prompt.input_ids if isinstance(prompt, Prompt) else prompt)
    except ValueError as error:
        raise VisionBridgeError("The rows of token ids differ in length. Pad them, as `prompt` does.") from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise VisionBridgeError(
            f"Token ids must be integers of shape [batch, length] or [length], not {ids.dtype} {list(ids.shape)}."
        )
    return ids


def _scattered(target: Any, slots: np.ndarray, parts: Sequence[Array]) -> Any:
    flat = target.reshape(-1, target.shape[-1])
    positions, start = like(np.flatnonzero(slots), flat), 0
    for part in parts:
        flat[positions[start : start + len(part)]] = embeddings_like(part, flat)
        start += len(part)
    return flat.reshape(target.shape)


def _checked(slots: np.ndarray, features: Features) -> list[ImageFeatures]:
    images, groups = flatten(features)
    counts, lengths = np.atleast_2d(slots).sum(1).tolist(), [len(image.embeddings) for image in images]
    if sum(counts) != sum(lengths):
        raise VisionBridgeError(
            f"The ids have {sum(counts)} image placeholders, but the images have {sum(lengths)} rows of embeddings. "
            "Make the ids with `prompt`, from the same images, and do not truncate them."
        )
    if groups is not None:
        lengths = [sum(len(image.embeddings) for image in group) for group in groups]
    if counts != lengths if groups is not None else not set(accumulate(counts)) <= {0, *accumulate(lengths)}:
        raise VisionBridgeError(
            f"The prompts have {counts} image placeholders, but their images have {lengths} embeddings."
        )
    return images


def _look_up(embed: Any, ids: np.ndarray, given: Any) -> Any:
    table = getattr(embed, "weight", None) if callable(embed) else embed
    if not callable(embed) and getattr(table, "ndim", None) != 2:
        raise VisionBridgeError("`embed` must be a [vocabulary, hidden] table, or a callable from ids to embeddings.")
    vocabulary = getattr(embed, "num_embeddings", None) if callable(embed) else len(embed)
    if vocabulary is not None:
        vocabulary += getattr(embed, "num_additional_embeddings", 0)
    if vocabulary is not None and ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        raise VisionBridgeError(
            f"Token ids run from {ids.min()} to {ids.max()}, but the LLM's vocabulary has {vocabulary} entries. "
            "Is it the LLM that this bundle was exported for?"
        )
    if table is None and is_torch(embed):
        table = next(embed.parameters(), None)
    # A plain function gets ids of the kind that the caller gave.
    indices = like(ids, given if table is None else table)
    embeddings = embed(indices) if callable(embed) else embed[indices]
    if "float" not in str(embeddings.dtype):
        raise VisionBridgeError(f"The LLM's embeddings are {embeddings.dtype}. Pass a callable that dequantizes them.")
    return embeddings


def _check_same_llm(expected: np.ndarray, found: np.ndarray) -> None:
    if found.shape != expected.shape:
        raise VisionBridgeError(f"The bundle's hidden size is {expected.shape[1]}, but the LLM's is {found.shape[1]}.")
    # Centred, since the rows of some tables share one large direction that would hide their differences.
    ours, theirs = (table - table.mean(0) for table in (expected, found))
    cosine = float((ours * theirs).sum() / max(np.linalg.norm(ours) * np.linalg.norm(theirs), 1e-30))
    if not cosine >= _SAME_LLM_COSINE:
        raise VisionBridgeError(
            f"This is not the LLM that the bundle was exported for: their embedding tables have cosine {cosine:.2f}. "
            "If the projector does suit this LLM, pass check_llm=False."
        )
