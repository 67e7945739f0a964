"""Gemma 3: SigLIP on one square, pooled. Its LLM attends in both directions within each image."""

from torch import nn
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.export.encoders import Normed
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size, require_settings
from visionbridge.geometry import FixedSize


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> FixedSize:
    require_settings(processor.image_processor, do_pan_and_scan=False)
    return fixed_size(processor.image_processor)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    words = processor.tokenizer
    return Layout(f"\n\n{words.boi_token}{{rows}}{words.eoi_token}\n\n", attention="images")


FAMILY = Family(
    model_types=("gemma3",),
    encoders=("siglip_vision_model",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=geometry,
    layout=layout,
    processor_defaults=lambda config: {"image_seq_length": config.mm_tokens_per_image},
    body=lambda model, geometry: nn.Sequential(Normed(model.vision_tower), model.multi_modal_projector),
    placeholder=lambda processor: processor.tokenizer.image_token,
)
