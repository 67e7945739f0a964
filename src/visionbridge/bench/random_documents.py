"""Document models with seeded random weights, as `random_models` has for the others."""

from typing import Any

import transformers
from transformers import PreTrainedModel, ProcessorMixin

from visionbridge.bench.random_models import encoder_config, randomized, template, text_config, tokenizer

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_GLM_TOKENS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
_PADDLE_TOKENS = {
    "image_token_id": "<|IMAGE_PLACEHOLDER|>",
    "vision_start_token_id": "<|IMAGE_START|>",
    "vision_end_token_id": "<|IMAGE_END|>",
}


def glm(
    family: str,
    processing: str,
    vision: dict[str, Any],
    images: dict[str, Any],
    videos: dict[str, Any] | None = None,
    **text: Any,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor.

    `family` is the start of its config's name, and `processing` that of its image and video processors' names. `images`
    and `videos` are their settings. A checkpoint with no settings for videos uses those for images.
    """
    vocabulary, patch = tokenizer(*_GLM_TOKENS.values()), {"patch_size": vision["patch_size"]}
    text = {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}} | text
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision,
        text_config=text_config(vocabulary, vision["out_hidden_size"], **text),
        **{name: vocabulary.convert_tokens_to_ids(token) for name, token in _GLM_TOKENS.items()},
    )
    marker = "<|begin_of_image|><|image|><|end_of_image|>"
    processor = getattr(transformers, f"{processing.replace('Glmga', 'Glm46V')}Processor")(
        getattr(transformers, f"{processing}ImageProcessor")(**images, **patch),
        vocabulary,
        getattr(transformers, f"{processing}VideoProcessor")(**videos or images, **patch),
        chat_template=template(marker, marker.replace("image", "video")),
    )
    return randomized(config), processor


def paddleocr(encoder: dict[str, Any], hidden: int, pixels: tuple[int, int]) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor. `pixels` is the fewest and the most that an image may have."""
    image, start, end = _PADDLE_TOKENS.values()
    vocabulary = tokenizer(start, end, image_token=image)
    config = transformers.PaddleOCRVLConfig(
        vision_config=encoder,
        text_config=text_config(
            vocabulary, hidden, rope_parameters=dict(_ROPE), head_dim=16, tie_word_embeddings=False
        ),
        tie_word_embeddings=False,
        **{name: vocabulary.convert_tokens_to_ids(token) for name, token in _PADDLE_TOKENS.items()},
    )
    images = transformers.PaddleOCRVLImageProcessor(
        min_pixels=pixels[0],
        max_pixels=pixels[1],
        patch_size=encoder["patch_size"],
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    processor = transformers.PaddleOCRVLProcessor(images, vocabulary, chat_template=template(start + image + end))
    return randomized(config), processor


_GLM_OCR = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 14}
FULL_SIZE = {
    "GLM-OCR": lambda: glm(
        "GlmOcr",
        "Glm46V",
        _GLM_OCR | {"out_hidden_size": 1536},
        {"size": {"shortest_edge": 12544, "longest_edge": 9633792}},
    ),
    "PaddleOCR-VL": lambda: paddleocr(
        encoder_config(1152, 27, 16, 384, 14) | {"intermediate_size": 4304}, 1024, (147384, 2822400)
    ),
}
"""Towers with the shapes of these checkpoints', and their processors' settings."""
