"""Gemma 3n: timm's MobileNet-V5 on one square, whose last two stages are fused into a grid of tokens."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import EndToken, Layout
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import mobilenet
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import FixedSize

_ARCHITECTURE = "mobilenetv5_300m_enc"


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: FixedSize) -> None:
        super().__init__()
        self.encoder, self.projector = mobilenet.rewritten(model.vision_tower.timm_model), model.embed_vision
        self.gain = model.config.vision_config.hidden_size**0.5

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(inputs_embeds=self.encoder(pixels).flatten(2).transpose(1, 2) * self.gain)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> FixedSize:
    if (found := config.vision_config.architecture) != _ARCHITECTURE:
        raise VisionBridgeError(f"A gemma3n model with a {found} tower is not supported. Supported: {_ARCHITECTURE}.")
    return fixed_size(processor.image_processor)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    return Layout(f"\n\n{processor.tokenizer.boi_token}{{rows}}{processor.tokenizer.eoi_token}\n\n")


def end_token(model: PreTrainedModel, processor: ProcessorMixin) -> EndToken:
    id = processor.tokenizer.eoi_token_id
    return EndToken(id, tuple(model.embed_vision(input_ids=torch.tensor([id]))[0].tolist()))


FAMILY = Family(
    model_types=("gemma3n",),
    tower_modules=("vision_tower", "embed_vision"),
    geometry=geometry,
    layout=layout,
    end_token=end_token,
    body=Body,
)
