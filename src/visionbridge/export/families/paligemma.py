"""PaliGemma: SigLIP on one square and a linear layer. Its LLM attends in both directions within the whole prompt."""

from torch import nn

from visionbridge.bundle.text import Layout
from visionbridge.export.encoders import Normed
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size

FAMILY = Family(
    model_types=("paligemma",),
    encoders=("siglip_vision_model",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    layout=lambda processor, config: Layout(
        after_images=processor.tokenizer.bos_token, end="\n", first_position=1, attention="prompt"
    ),
    body=lambda model, geometry: nn.Sequential(Normed(model.vision_tower), model.multi_modal_projector),
)
