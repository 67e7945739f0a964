"""Models for edge devices, with seeded random weights. `random_models` has the pieces that they are made from."""

from typing import Any

import transformers
from transformers import PreTrainedModel, ProcessorMixin

from visionbridge.bench.random_models import language, randomized, template, tokenizer

_LFM2_GRID_TOKENS = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 10 // row + 1)]
_LFM2_TOKENS = "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *_LFM2_GRID_TOKENS


def lfm2_vl(
    vision: dict[str, Any], projector: int, hidden: int, **images: Any
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor. `projector` is that one's inner width, and `images` has the processor's settings."""
    vocabulary = tokenizer(*_LFM2_TOKENS)
    layers: dict[str, Any] = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    config = transformers.Lfm2VlConfig(
        vision_config={**vision, "model_type": "siglip2_vision_model", "vision_use_head": False},
        projector_hidden_size=projector,
        **language(vocabulary, hidden, model_type="lfm2", block_auto_adjust_ff_dim=False, **layers),
    )
    image_processor = transformers.Lfm2VlImageProcessor(encoder_patch_size=vision["patch_size"], **images)
    return randomized(config), transformers.Lfm2VlProcessor(image_processor, vocabulary, "{{ bos_token }}" + template())


_SIGLIP_2_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
FULL_SIZE = {
    "LFM2-VL-450M": lambda: lfm2_vl(_SIGLIP_2_BASE | {"patch_size": 16, "num_patches": 256}, 2560, 1024),
}
"""Towers with the shapes of these checkpoints'."""
