"""The model classes of vLLM that the plugin covers, and those that it refuses for a cause of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from visionbridge.integrations.vllm_plugin.layouts import pictures, tiles, views
from visionbridge.integrations.vllm_plugin.layouts.base import Fields, TiledImage

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
"""The field that holds the pixels of each kind of input. A family's functions always find them under these names."""

_ONEVISION_TILES = 9  # vLLM's prompts assume this bound, whatever the model's config says
_VIEWS_RATIO = 1000  # the engine of a bundle with views is built for proportions up to this
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Family:
    read: Callable[[Fields, Any, Any], list[TiledImage]]
    """From the fields, the model's config and the bundle's geometry rule: each image's tiles, in the tower's order."""
    channel_run: Callable[[Sequence[int]], int] = lambda shape: shape[-2] * shape[-1]
    """From the shape of `pixel_values`: how many consecutive values are of one colour channel."""
    for_transformers: Callable[[Fields], Fields] = dict
    """One image's fields as the arguments of transformers' `get_image_features`."""
    owner: str = ""
    """The submodule of vLLM's model that holds the tower's modules."""
    modules: tuple[str, ...] = ()
    """vLLM's names for those modules, if they are not the names that transformers gives them."""
    loads_by_name: bool = False
    """vLLM's class looks up each of the tower's tensors among its own parameters, and fails if there is none."""
    pixel_fields: Mapping[str, str] = field(default_factory=PIXELS.copy)
    """vLLM's own names for `PIXELS`."""
    exported_as: tuple[str, ...] = ()
    """The model types that a bundle may name, where vLLM's config has another."""
    statistics: tuple[Sequence[float], Sequence[float]] | None = None
    """The mean and the deviation that vLLM normalizes by, if it does not take them from the checkpoint."""
    rounded_values: Callable[[Tensor], Tensor] | None = None
    """From levels to the processor's values, if it does not compute those in float32."""
    ratio_limit: int | None = None
    """Thinner images are refused, where vLLM's processor would make ever longer views of them."""
    features: Callable[[Any, Fields], Tensor] | None = None
    """Stands in for transformers' `get_image_features`. It is pickled by its name."""
    read_videos: Callable[[Fields, Any], list[list[TiledImage]]] | None = None
    """From the fields and the model's config: each video's frames, or pairs of them. None if vLLM takes no video."""
    video_for_transformers: Callable[[Fields], Fields] = dict
    """One video's fields as the arguments of `get_video_features` or, if they have no video, `get_image_features`."""


_ONE_TILE = Family(tiles.one_tile)
_COUNTED_TILES = Family(partial(tiles.counted_tiles, "num_patches"))
_IDEFICS3 = replace(
    _COUNTED_TILES, for_transformers=lambda fields: {"pixel_values": fields["pixel_values"][None]}, owner="model"
)
_PIXTRAL = Family(pictures.pixtral, for_transformers=pictures.with_sizes)
_QWEN = Family(pictures.qwen, channel_run=lambda shape: shape[-1] // 3, read_videos=pictures.qwen_videos)
_GEMMA4 = Family(
    pictures.gemma4,
    channel_run=lambda shape: 1,
    for_transformers=pictures.gemma4_arguments,
    read_videos=partial(pictures.gemma4_videos, pictures.gemma4),
    video_for_transformers=pictures.gemma4_frames,
)
_MINICPM = Family(
    views.minicpm,
    for_transformers=views.minicpm_arguments,
    modules=("vpm", "vit_merger", "merger"),
    pixel_fields=PIXELS | {"video": "video_pixel_values"},
    ratio_limit=_VIEWS_RATIO,
    read_videos=views.minicpm_videos,
    video_for_transformers=lambda fields: views.minicpm_arguments(views.minicpm_frames(fields)),
)

FAMILIES = {
    "Blip2ForConditionalGeneration": _ONE_TILE,
    "Cohere2VisionForConditionalGeneration": _COUNTED_TILES,
    "ColPaliModel": _ONE_TILE,
    "Cosmos3ForConditionalGeneration": _QWEN,
    "Gemma3ForConditionalGeneration": _COUNTED_TILES,
    "Gemma3nForConditionalGeneration": _ONE_TILE,
    "Gemma4ForConditionalGeneration": _GEMMA4,
    "Gemma4UnifiedForConditionalGeneration": replace(
        _GEMMA4,
        read=pictures.gemma4_unified,
        modules=("vision_embedder", "embed_vision"),
        read_videos=partial(pictures.gemma4_videos, pictures.gemma4_unified),
    ),
    "Glm4vForConditionalGeneration": _QWEN,
    "Glm4vMoeForConditionalGeneration": _QWEN,
    "Glm5NextForConditionalGeneration": _QWEN,
    "GlmOcrForConditionalGeneration": _QWEN,
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "InternS1ForConditionalGeneration": Family(  # it serves InternVL
        partial(tiles.counted_tiles, "image_num_patches"),
        read_videos=tiles.internvl_videos,
        video_for_transformers=lambda fields: {"pixel_values": fields["pixel_values_videos"]},
    ),
    "Lfm2VLForConditionalGeneration": Family(
        views.lfm2, channel_run=lambda shape: 1, for_transformers=views.lfm2_arguments, ratio_limit=_VIEWS_RATIO
    ),
    "LightOnOCRForConditionalGeneration": replace(
        _PIXTRAL,
        read=pictures.lighton_ocr,
        modules=("vision_tower", "multi_modal_projector"),
        exported_as=("lighton_ocr",),
    ),
    "Llama4ForConditionalGeneration": Family(
        partial(tiles.counted_tiles, "patches_per_image"),
        loads_by_name=True,
        rounded_values=tiles.llama4_values,
        features=tiles.llama4_features,
    ),
    "LlavaForConditionalGeneration": _ONE_TILE,
    "LlavaNextForConditionalGeneration": Family(partial(tiles.any_resolution, None)),
    "LlavaOnevisionForConditionalGeneration": Family(
        partial(tiles.any_resolution, _ONEVISION_TILES),
        read_videos=tiles.onevision_videos,
        # The argument's name differs between releases of transformers.
        video_for_transformers=lambda fields: {**fields, "pixel_values": fields["pixel_values_videos"]},
    ),
    "MiniCPMOcrForConditionalGeneration": _MINICPM,
    "MiniCPMV4_6ForConditionalGeneration": _MINICPM,
    "Mistral3ForConditionalGeneration": _PIXTRAL,
    "PaddleOCRVLForConditionalGeneration": Family(
        pictures.paddleocr,
        for_transformers=pictures.paddleocr_arguments,
        modules=("visual", "mlp_AR"),
        features=pictures.paddleocr_features,
    ),
    "PaliGemmaForConditionalGeneration": _ONE_TILE,
    "QianfanOCRForConditionalGeneration": Family(
        partial(tiles.counted_tiles, "image_num_patches"),
        modules=("vision_model", "mlp1"),
        pixel_fields={"image": "pixel_values_flat"},
        statistics=_IMAGENET,
    ),
    "Qwen2VLForConditionalGeneration": _QWEN,
    "Qwen2_5OmniThinkerForConditionalGeneration": replace(_QWEN, exported_as=("qwen2_5_omni_thinker",)),
    "Qwen2_5_VLForConditionalGeneration": _QWEN,
    "Qwen3OmniMoeThinkerForConditionalGeneration": replace(_QWEN, exported_as=("qwen3_omni_moe_thinker",)),
    "Qwen3VLForConditionalGeneration": _QWEN,
    "Qwen3VLMoeForConditionalGeneration": _QWEN,
    "Qwen3_5ForConditionalGeneration": _QWEN,
    "Qwen3_5MoeForConditionalGeneration": _QWEN,
    "Qwen4ExpForConditionalGeneration": replace(_QWEN, exported_as=("qwen4_exp", "qwen4_moe")),
    "SmolVLMForConditionalGeneration": _IDEFICS3,
}
"""By the name of vLLM's class."""

_OWN_CODE = "vLLM needs that checkpoint's own code"
REFUSED = {
    "DeepseekOCR2ForCausalLM": "That class takes DeepSeek's own config, and a bundle is made from transformers'.",
    "InternVLChatModel": f"{_OWN_CODE}. Serve the model's conversion for transformers, whose name ends in -hf.",
    "KimiK25ForConditionalGeneration": f"{_OWN_CODE}, and mixes its images with video that a bundle cannot take.",
}
"""Classes of models that can be exported, with why the plugin does not cover them."""


def family_of(class_name: str, config: Any) -> Family:
    """LLaVA's class also serves Pixtral, whose tower takes whole pictures."""
    is_pixtral = class_name == "LlavaForConditionalGeneration" and config.vision_config.model_type == "pixtral"
    return _PIXTRAL if is_pixtral else FAMILIES[class_name]


def inner_config(config: Any) -> Any:
    """The config that has the tower's and the LLM's. Qwen Omni's and ColPali's may hold that in another."""
    return getattr(config, "thinker_config", None) or getattr(config, "vlm_config", None) or config
