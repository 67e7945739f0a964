"""LLaVA: chosen layers of a CLIP or SigLIP encoder, through an MLP."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from visionbridge.export.encoders import ENCODERS, Layers
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import Geometry


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Geometry) -> None:
        super().__init__()
        self.encoder = Layers(model.vision_tower, model.config.vision_feature_layer)
        self.first_token = 1 if model.config.vision_feature_select_strategy == "default" else 0
        self.projector = model.multi_modal_projector

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(torch.cat([state[:, self.first_token :] for state in self.encoder(pixels)], dim=-1))


def processor_defaults(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        "patch_size": config.vision_config.patch_size,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": int(config.vision_config.model_type == "clip_vision_model"),
    }


FAMILY = Family(
    model_types=("llava",),
    encoders=ENCODERS,
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    body=Body,
    processor_defaults=processor_defaults,
)
