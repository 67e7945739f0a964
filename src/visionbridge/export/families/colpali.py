"""ColPali: PaliGemma, with a head that gives a page one embedding for each token, for search."""

import copy

from PIL import Image
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.families import paligemma
from visionbridge.export.families.base import Family
from visionbridge.export.families.wrapped import wrapped_family
from visionbridge.geometry import Geometry


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Geometry:
    return wrapped_family(config.vlm_config, ("paligemma",)).geometry(processor, config.vlm_config)


def ask(processor: ProcessorMixin, text: str, images: list[Image.Image]) -> Inputs:
    """Its processor takes no text beside an image, and writes its `visual_prompt_prefix` instead."""
    processor = copy.copy(processor)
    processor.visual_prompt_prefix = text
    return processor(images=images)


FAMILY = Family(
    model_types=("colpali",),
    tower_modules=paligemma.FAMILY.tower_modules,
    geometry=geometry,
    layout=lambda processor, config: Layout(
        after_images=processor.tokenizer.bos_token, end="\n", place="front", first_position=1, attention="prompt"
    ),
    body=paligemma.FAMILY.body,
    ask=ask,
)
