"""FastVLM: timm's FastViT, whose last map of features goes through an MLP."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import Geometry


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Geometry) -> None:
        super().__init__()
        self.encoder, self.projector = model.vision_tower.timm_model, model.multi_modal_projector

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(self.encoder.forward_features(pixels).flatten(2).transpose(1, 2))


FAMILY = Family(
    model_types=("fast_vlm",),
    encoders=("timm_wrapper",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    body=Body,
)
