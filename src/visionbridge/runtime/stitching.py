"""Puts images' rows in place of their placeholders in an LLM's embeddings, for numpy, CuPy and torch alike."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.prompts import Features, Prompt, flatten

# Tables of unrelated models score near 0, and a 4-bit copy of the right one near 0.99.
_SAME_LLM_COSINE = 0.9


def stitch(
    prompt: Prompt | Any, features: Features, embed: Any, placeholder_id: int, sample: EmbeddingSample | None
) -> Any:
    """`[batch, length]` or `[length]` ids in; the same with a hidden axis out."""
    given = prompt.input_ids if isinstance(prompt, Prompt) else prompt
    ids = _to_numpy(given)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise VisionBridgeError(
            f"Token ids must be integers of shape [batch, length] or [length], not {ids.dtype} {list(ids.shape)}."
        )
    images, groups = flatten(features)
    slots = ids == placeholder_id
    _check_counts(np.atleast_2d(slots).sum(1).tolist(), images, groups)

    # The placeholder may lie beyond the LLM's table, and its embedding is overwritten anyway.
    text_ids = np.where(slots, 0, ids).astype(np.int64)
    embeddings = _look_up(embed, text_ids, given)
    for image in images:
        if (width := image.embeddings.shape[-1]) != embeddings.shape[-1]:
            raise VisionBridgeError(
                f"The image's rows are {width} wide, but the LLM's hidden size is {embeddings.shape[-1]}."
            )
    if sample is not None:
        _check_same_llm(embed, sample, given)

    flat = embeddings.reshape(-1, embeddings.shape[-1])
    positions, start = _like(np.flatnonzero(slots), flat), 0
    for image in images:
        end = start + len(image.embeddings)
        flat[positions[start:end]] = _cast(_like(image.embeddings, flat), flat.dtype)
        start = end
    return flat.reshape(embeddings.shape)


def _check_counts(slots: list[int], images: Sequence[ImageFeatures], groups: list[list[ImageFeatures]] | None) -> None:
    rows = [len(image.embeddings) for image in images]
    if sum(slots) != sum(rows):
        raise VisionBridgeError(
            f"The ids have {sum(slots)} image placeholders, but the images have {sum(rows)} rows. "
            "Make the ids with `prompt`, from the same images, and do not truncate them."
        )
    if groups is not None:
        rows = [sum(len(image.embeddings) for image in group) for group in groups]
    if slots != rows if groups is not None else not set(accumulate(slots)) <= {0, *accumulate(rows)}:
        raise VisionBridgeError(f"The prompts have {slots} image placeholders, but their images have {rows} rows.")


def _look_up(embed: Any, ids: np.ndarray, given: Any) -> Any:
    table = getattr(embed, "weight", None) if callable(embed) else embed
    if not callable(embed) and getattr(table, "ndim", None) != 2:
        raise VisionBridgeError("`embed` must be a [vocabulary, hidden] table, or a callable from ids to embeddings.")
    vocabulary = getattr(embed, "num_embeddings", None) if callable(embed) else len(embed)
    if vocabulary is not None and ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        raise VisionBridgeError(
            f"Token ids run from {ids.min()} to {ids.max()}, but the LLM's vocabulary has {vocabulary} entries. "
            "Is it the LLM that this bundle was exported for?"
        )
    if table is None and _is_torch(embed):
        table = next(embed.parameters(), None)
    # A plain function gets ids of the kind that the caller gave.
    indices = _like(ids, given if table is None else table)
    embeddings = embed(indices) if callable(embed) else embed[indices]
    if "float" not in str(embeddings.dtype):
        raise VisionBridgeError(f"The LLM's embeddings are {embeddings.dtype}. Pass a callable that dequantizes them.")
    return embeddings


def _check_same_llm(embed: Any, sample: EmbeddingSample, given: Any) -> None:
    found = _look_up(embed, sample.ids[None], given)[0]
    rows = _to_numpy(found.detach().float() if _is_torch(found) else found).astype(np.float32)
    if rows.shape != sample.rows.shape:
        raise VisionBridgeError(
            f"The bundle's hidden size is {sample.rows.shape[1]}, but the LLM's is {rows.shape[1]}."
        )
    # Centred, since the rows of some tables share one large direction that would hide their differences.
    ours, theirs = (table - table.mean(0) for table in (sample.rows, rows))
    cosine = float((ours * theirs).sum() / max(np.linalg.norm(ours) * np.linalg.norm(theirs), 1e-30))
    if not cosine >= _SAME_LLM_COSINE:
        raise VisionBridgeError(
            f"This is not the LLM that the bundle was exported for: their embedding tables have cosine {cosine:.2f}. "
            "If the projector does suit this LLM, pass check_llm=False."
        )


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor | torch.nn.Module)


def _is_cupy(value: Any) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def _to_numpy(value: Any) -> np.ndarray:
    if _is_torch(value):
        return value.detach().cpu().numpy()
    try:
        return value.get() if _is_cupy(value) else np.asarray(value)
    except ValueError as error:
        raise VisionBridgeError("The rows of token ids differ in length. Pad them, as `prompt` does.") from error


def _like(array: Array, model: Any) -> Any:
    """`array` in the library and on the device of `model`. Rows on a GPU do not pass through the host."""
    if _is_torch(model):
        torch = sys.modules["torch"]
        return (torch.from_dlpack(array) if _is_cupy(array) else torch.as_tensor(array)).to(model.device)
    if _is_cupy(model):
        with model.device:
            return sys.modules["cupy"].asarray(array)
    return _to_numpy(array)


def _cast(rows: Any, dtype: Any) -> Any:
    with np.errstate(over="ignore"):
        cast = rows.to(dtype) if _is_torch(rows) else rows.astype(dtype, copy=False)
    if str(dtype).removeprefix("torch.") == "float16" and not abs(cast).max() < float("inf"):
        raise VisionBridgeError("The image's rows overflow float16. Run the LLM in bfloat16 or float32.")
    return cast
