"""LLaVA: chosen layers of a CLIP or SigLIP encoder, through an MLP."""

from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.bundle.manifest import Layout, Size
from visionbridge.errors import VisionBridgeError
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size

_ENCODERS = ("clip_vision_model", "siglip_vision_model")


class Body(nn.Module):
    def __init__(self, model: Any, tile: Size) -> None:
        super().__init__()
        config, vision = model.config, model.vision_tower
        if (encoder := config.vision_config.model_type) not in _ENCODERS:
            raise VisionBridgeError(
                f"LLaVA with a {encoder} tower is not supported. Supported: {', '.join(_ENCODERS)}."
            )
        # Hidden state 0 is the first layer's input, and the last one is taken before the encoder's final norm.
        states, chosen = len(vision.encoder.layers) + 1, config.vision_feature_layer
        chosen = [chosen] if isinstance(chosen, int) else chosen
        if not all(-states <= index < states for index in chosen):
            raise VisionBridgeError(f"vision_feature_layer is {chosen}, but the tower has {states - 1} layers.")
        self.chosen = [index % states for index in chosen]
        self.first_token = 1 if config.vision_feature_select_strategy == "default" else 0
        self.embeddings = vision.embeddings
        self.norm = getattr(vision, "pre_layrnorm", nn.Identity())
        self.layers = vision.encoder.layers[: max(self.chosen)]
        self.projector = model.multi_modal_projector

    def forward(self, pixels: Tensor) -> Tensor:
        states = [self.norm(self.embeddings(pixels))]
        for layer in self.layers:
            states.append(layer(states[-1], None))
        return self.projector(torch.cat([states[index][:, self.first_token :] for index in self.chosen], dim=-1))


FAMILY = Family(
    model_types=("llava",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=fixed_size,
    layout=lambda processor: Layout(),
    body=Body,
    features=lambda model, pixels: model.get_image_features(pixels, return_dict=True).pooler_output,
)
