"""Embeddings in the form that SGLang's offline engine takes. It does not import SGLang."""

from typing import Any

import numpy as np
import torch

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.pairing import by_kind, patch_grid, prompt_text, require_family, with_deepstack
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.arrays import embeddings_like
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.prompting.messages import Messages
from visionbridge.runtime.prompting.video import item_seconds

__all__ = ["generate_arguments"]
_TAKE_EMBEDDINGS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl", "gemma3"


def generate_arguments(
    bridge: Bridge,
    text: str | Messages,
    features: Features,
    dtype: torch.dtype = torch.bfloat16,
    add_special_tokens: bool | None = None,
) -> dict[str, Any]:
    """Arguments for `Engine.generate`. `text` is messages or a template's text, and `dtype` is the LLM's."""
    require_family(
        bridge, _TAKE_EMBEDDINGS, "SGLang's precomputed embeddings", f"They suit: {', '.join(_TAKE_EMBEDDINGS)}."
    )
    images, _ = flatten(features)
    ids = bridge.prompt(prompt_text(bridge, text), images, add_special_tokens=add_special_tokens).input_ids
    arguments: dict[str, Any] = {"input_ids": ids[0].tolist()}
    kinds = by_kind(images)
    for kind, members in kinds.items():
        # One item for all of a prompt's images, or videos. In this format the scheduler takes it, whatever the model.
        embeddings = embeddings_like(np.concatenate(list(map(with_deepstack, members))), torch.empty(0, dtype=dtype))
        item = {"format": "processor_output", "input_ids": torch.from_numpy(ids), "precomputed_embeddings": embeddings}
        if (grids := [patch_grid(bridge, image) for image in members])[0] is not None:
            item[f"{kind}_grid_thw"] = torch.tensor(grids)
        if kind == "video":
            item |= _video_fields(bridge, members, is_beside_images="image" in kinds)
        arguments[f"{kind}_data"] = [item]
    return arguments


def _video_fields(bridge: Bridge, videos: list[ImageFeatures], is_beside_images: bool) -> dict[str, Any]:
    """Without a modality, SGLang takes any precomputed embeddings for an image's."""
    layout = bridge.text.video
    if layout is None or bridge.text.layout.positions != "mrope":
        raise VisionBridgeError(
            "SGLang would look for this model's video at another token than its processor writes. Send it the file."
        )
    if layout.time != "seconds":
        return {"modality": "video"}
    if is_beside_images:
        raise VisionBridgeError(
            "SGLang reads a video's rate only from the first item, which is the images', so this model's video would "
            "get wrong positions. Send images and videos in separate prompts."
        )
    return {"modality": "video", "second_per_grid_ts": torch.tensor([item_seconds(layout, one) for one in videos])}
