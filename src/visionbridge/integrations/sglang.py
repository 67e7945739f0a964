"""Embeddings in the form that SGLang's offline engine takes. It does not import SGLang."""

from typing import Any

import numpy as np
import torch

from visionbridge.integrations.pairing import patch_grid, prompt_text, require_family, with_deepstack
from visionbridge.runtime import Bridge
from visionbridge.runtime.arrays import embeddings_like
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.prompting.messages import Messages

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
    if not images:
        return {"input_ids": ids[0].tolist()}
    # One item for all of a prompt's images. In this format the scheduler takes it, whatever the model's code.
    embeddings = embeddings_like(
        np.concatenate([with_deepstack(image) for image in images]), torch.empty(0, dtype=dtype)
    )
    item = {"format": "processor_output", "input_ids": torch.from_numpy(ids), "precomputed_embeddings": embeddings}
    if (grids := [patch_grid(bridge, image) for image in images])[0] is not None:
        item["image_grid_thw"] = torch.tensor(grids)
    return {"input_ids": ids[0].tolist(), "image_data": [item]}
