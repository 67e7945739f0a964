"""Embeddings in the forms that vLLM takes, offline and through its OpenAI-style server. It does not import vLLM."""

import base64
import hashlib
import io
from typing import Any

import numpy as np

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.pairing import (
    by_kind,
    kind_of,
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
from visionbridge.runtime.prompting.video import item_seconds, item_times

__all__ = ["chat_part", "completion_body", "embeds_request", "image_request"]
# vLLM gives all of these the processor of a Qwen-VL.
_TAKE_VIDEO = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("qwen4_exp", "qwen4_moe", "cosmos3_omni"),
)
_TAKE_EMBEDDINGS = (
    *("llava", "llava_next", "llava_onevision", "internvl", "paligemma", "blip-2", *_TAKE_VIDEO),
    *("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr"),
)
"""Not Qwen Omni: vLLM 0.32 does not split its embeddings by image, and its engine then stops."""
_STEP = "second_per_grid_ts"


def require_image_embeds(bridge: Bridge, instead: str | None = None) -> None:
    # vLLM lays Pixtral's lines out from the pixels, in LLaVA's class too.
    if bridge.manifest.source.family not in _TAKE_EMBEDDINGS or bridge.text.layout.line_break:
        require_plain_sequence(
            bridge, "vLLM", instead or "vLLM takes no image_embeds for it; use the plugin or transformers."
        )
        require_family(bridge, (), "vLLM's image_embeds", instead or "Use embeds_request or completion_body.")


def require_video_embeds(bridge: Bridge, instead: str = "Use embeds_request or completion_body.") -> None:
    """vLLM sizes a video's place in the prompt from a grid of patches. Without one, it needs the frames' pixels."""
    if (family := bridge.manifest.source.family) in _TAKE_VIDEO:
        return
    if bridge.text.layout.positions == "flat":
        raise VisionBridgeError(f"vLLM takes no video_embeds for a {family} model: it needs the frames. {instead}")
    raise VisionBridgeError(
        f"A {family} model's video cannot go as video_embeds, since vLLM times it in another way than Qwen-VL's. "
        "Send vLLM the file, and run the tower inside it by setting VISIONBRIDGE_BUNDLE."
    )


def image_request(bridge: Bridge, text: str | Messages, features: Features) -> dict[str, Any]:
    """For `LLM(..., enable_mm_embeds=True).generate`. `text` is messages or a template's text."""
    import torch

    require_image_embeds(bridge)
    text, (images, _) = prompt_text(bridge, text), flatten(features)
    bridge.prompt(text, images)  # it raises unless there is one marker for each image
    request: dict[str, Any] = {"prompt": text}
    for kind, members in by_kind(images).items():
        each = [_fields(bridge, image) for image in members]
        data: dict[str, Any] = {name: [torch.from_numpy(fields[name]) for fields in each] for name in each[0]}
        embeddings = data.pop(f"{kind}_embeds")
        if data:  # Timestamps stay in a list, since videos differ in length.
            data = {name: values if name == "timestamps" else torch.stack(values) for name, values in data.items()}
            embeddings = {f"{kind}_embeds": torch.cat(embeddings), **data}
        request.setdefault("multi_modal_data", {})[kind] = embeddings
        if _STEP in data:
            request["multi_modal_uuids"] = {kind: list(map(_identity, each))}
    return request


def chat_part(bridge: Bridge, image: ImageFeatures) -> dict[str, Any]:
    """An image or a video as one part of a message, for a server that was started with `--enable-mm-embeds`."""
    require_image_embeds(bridge)
    bridge.check_tower(image)
    fields, name = _fields(bridge, image), f"{kind_of(image)}_embeds"
    # vLLM takes a JSON array only for what decides the prompt's tokens.
    value = {key: _npy(array) if key in (name, _STEP) else array.tolist() for key, array in fields.items()}
    part = {"type": name, name: value if len(value) > 1 else value[name]}
    return part | ({"uuid": _identity(fields)} if _STEP in fields else {})


def _fields(bridge: Bridge, image: ImageFeatures) -> dict[str, np.ndarray]:
    """One image's or video's arrays, by vLLM's names."""
    kind, layout = kind_of(image), bridge.text.video
    fields = {f"{kind}_embeds": with_deepstack(image)}
    if (grid := patch_grid(bridge, image)) is not None:
        fields[f"{kind}_grid_thw"] = np.array(grid)
    if kind == "video":
        require_video_embeds(bridge)
        if layout is None:
            raise VisionBridgeError("These are a video's embeddings, and this bundle takes no video.")
        if layout.time == "seconds":
            fields[_STEP] = np.array(item_seconds(layout, image))
        if layout.time == "separate":
            fields["timestamps"] = item_times(layout, image)
    return fields


def _identity(fields: dict[str, np.ndarray]) -> str:
    """vLLM's own hash leaves the step out, so its prefix cache would confuse equal frames at different rates."""
    digest = hashlib.sha256()
    for array in fields.values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _npy(array: np.ndarray) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return _base64(file)


def embeds_request(
    bridge: Bridge, text: str | Messages, features: Features, embed: Any, add_special_tokens: bool | None = None
) -> dict[str, Any]:
    """The whole prompt as embeddings, for `LLM(..., enable_prompt_embeds=True).generate`. `embed` is as in `stitch`."""
    import torch

    if name := {"gemma4": "Gemma 4", "gemma3n": "Gemma 3n"}.get(bridge.manifest.source.family):
        raise VisionBridgeError(f"{name} would be wrong through prompt_embeds: its layers read the token ids too.")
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
