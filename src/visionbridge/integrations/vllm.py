"""Embeddings in the forms that vLLM takes, offline and through its OpenAI-style server. It does not import vLLM."""

import base64
import io
from typing import Any

import numpy as np

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.pairing import (
    patch_grid,
    prompt_text,
    require_family,
    require_plain_sequence,
    with_deepstack,
)
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.prompting.messages import Messages

__all__ = ["chat_part", "completion_body", "embeds_request", "image_request"]
_TAKE_EMBEDDINGS = (
    *("llava", "llava_next", "llava_onevision", "internvl", "paligemma", "blip-2"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def require_image_embeds(bridge: Bridge, instead: str | None = None) -> None:
    # vLLM lays Pixtral's lines out from the pixels, in LLaVA's class too.
    if bridge.manifest.source.family not in _TAKE_EMBEDDINGS or bridge.text.layout.line_break:
        require_plain_sequence(bridge, "vLLM", instead or "vLLM takes no image_embeds for it; use transformers.")
        require_family(bridge, (), "vLLM's image_embeds", instead or "Use embeds_request or completion_body.")


def image_request(bridge: Bridge, text: str | Messages, features: Features) -> dict[str, Any]:
    """For `LLM(..., enable_mm_embeds=True).generate`. `text` is messages or a template's text."""
    import torch

    require_image_embeds(bridge)
    text, (images, _) = prompt_text(bridge, text), flatten(features)
    bridge.prompt(text, images)  # it raises unless there is one marker for each image
    if not images:
        return {"prompt": text}
    embeddings: Any = [torch.from_numpy(with_deepstack(image)) for image in images]
    if (grids := [patch_grid(bridge, image) for image in images])[0] is not None:
        embeddings = {"image_embeds": torch.cat(embeddings), "image_grid_thw": torch.tensor(grids)}
    return {"prompt": text, "multi_modal_data": {"image": embeddings}}


def chat_part(bridge: Bridge, image: ImageFeatures) -> dict[str, Any]:
    """One part of a message, for a server that was started with `--enable-mm-embeds`."""
    require_image_embeds(bridge)
    bridge.check_tower(image)
    file = io.BytesIO()
    np.save(file, with_deepstack(image))
    embeddings, grid = _base64(file), patch_grid(bridge, image)
    value = embeddings if grid is None else {"image_embeds": embeddings, "image_grid_thw": grid}
    return {"type": "image_embeds", "image_embeds": value}


def embeds_request(
    bridge: Bridge, text: str | Messages, features: Features, embed: Any, add_special_tokens: bool | None = None
) -> dict[str, Any]:
    """The whole prompt as embeddings, for `LLM(..., enable_prompt_embeds=True).generate`. `embed` is as in `stitch`."""
    import torch

    if bridge.manifest.source.family == "gemma4":
        raise VisionBridgeError("Gemma 4 would be wrong through prompt_embeds: its layers read the token ids too.")
    require_plain_sequence(bridge, "prompt_embeds", "Use image_request or chat_part, if vLLM takes its embeddings.")
    prompt = bridge.prompt(prompt_text(bridge, text), features, add_special_tokens=add_special_tokens)
    (embeddings,) = bridge.stitch(prompt, features, embed)
    tensor = embeddings if isinstance(embeddings, torch.Tensor) else torch.from_numpy(to_numpy(embeddings))
    return {"prompt_embeds": tensor.detach().cpu().clone()}


def completion_body(
    bridge: Bridge, text: str | Messages, features: Features, embed: Any, add_special_tokens: bool | None = None
) -> dict[str, Any]:
    """The same for `/v1/completions`, on a server that was started with `--enable-prompt-embeds`."""
    import torch

    file = io.BytesIO()
    torch.save(embeds_request(bridge, text, features, embed, add_special_tokens)["prompt_embeds"], file)
    return {"prompt_embeds": _base64(file)}


def _base64(file: io.BytesIO) -> str:
    return base64.b64encode(file.getbuffer()).decode()
