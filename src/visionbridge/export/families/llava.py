"""LLaVA and VipLLaVA: chosen layers of a CLIP or SigLIP encoder, through an MLP."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from visionbridge.export.encoders import ENCODERS, Layers
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import Geometry


def _strategy(config: PreTrainedConfig) -> str:
    """VipLLaVA always drops the first token, whatever its config says."""
    return "default" if config.model_type == "vipllava" else str(config.vision_feature_select_strategy)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Geometry) -> None:
        super().__init__()
        config = model.config
        # VipLLaVA's setting has the plural name in some releases of transformers, and both in the others.
        chosen = config.vision_feature_layers if config.model_type == "vipllava" else config.vision_feature_layer
        self.encoder = Layers(model.vision_tower, chosen)
        self.first_token = 1 if _strategy(config) == "default" else 0
        self.projector = model.multi_modal_projector

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(torch.cat([state[:, self.first_token :] for state in self.encoder(pixels)], dim=-1))


def processor_defaults(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        "patch_size": config.vision_config.patch_size,
        "vision_feature_select_strategy": _strategy(config),
        "num_additional_image_tokens": int(config.vision_config.model_type == "clip_vision_model"),
    }


FAMILY = Family(
    model_types=("llava", "vipllava"),
    encoders=ENCODERS,
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    body=Body,
    processor_defaults=processor_defaults,
)
