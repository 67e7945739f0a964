"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: the towers of Qwen2.5-VL and Qwen3-VL. Audio is not supported."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from msgspec import structs
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import qwen2_5_vl, qwen2_vl, qwen3_vl
from visionbridge.export.processors.video import VideoSupport, layout_of
from visionbridge.geometry import Area


def _enclosed(processor: ProcessorMixin, text: str) -> str:
    """The model gives positions in two dimensions only to what is between these tokens, so markers include them."""
    return f"{processor.vision_bos_token}{text}{processor.vision_eos_token}"


def positions(model: PreTrainedModel, inputs: Inputs) -> torch.Tensor:
    names = {name: name for name in ("input_ids", "attention_mask", "image_grid_thw", "video_grid_thw")}
    names["video_second_per_grid"] = "second_per_grids"
    return model.get_rope_index(**{names[name]: torch.as_tensor(inputs[name]) for name in names if name in inputs})[0]


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Area) -> VideoSupport:
    """The processor sets the bounds on a frame's size, over those of its video processor."""
    support, size = qwen2_vl.video(processor, config, rule), processor.videos_kwargs["size"]
    frame = structs.replace(support.settings.geometry, least=size["shortest_edge"], most=size["longest_edge"])
    fields: dict[str, Any] = {"start": processor.vision_bos_token, "end": processor.vision_eos_token}
    fields |= {"time": "seconds", "positions_per_second": config.position_id_per_seconds, "seconds_first": True}
    wrapper = _enclosed(processor, processor.video_token)
    layout = layout_of(processor, processor.video_token, frames=2, wrapper=wrapper, **fields)
    return replace(support, settings=structs.replace(support.settings, geometry=frame), layout=layout)


def _refuse_video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Area) -> NoReturn:
    raise VisionBridgeError(
        "Qwen3-Omni gives a video's frames fractional positions, and only whole ones are supported."
    )


_SHARED: dict[str, Any] = {
    "marker": lambda processor: _enclosed(processor, processor.image_token),
    "layout": lambda processor, config: Layout(_enclosed(processor, "{rows}"), positions="mrope"),
    "positions": positions,
}
FAMILY = replace(
    qwen2_5_vl.FAMILY,
    model_types=("qwen2_5_omni_thinker",),
    video=video,
    video_settings=lambda processor, rate: {"fps": rate, "size": processor.videos_kwargs["size"]},
    **_SHARED,
)
QWEN3_FAMILY = replace(qwen3_vl.FAMILY, model_types=("qwen3_omni_moe_thinker",), video=_refuse_video, **_SHARED)
