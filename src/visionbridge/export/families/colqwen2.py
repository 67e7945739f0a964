"""ColQwen2: Qwen2-VL or Qwen2.5-VL, with a head that gives a page one embedding for each token, for search."""

import copy

import torch
from PIL import Image
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.families import qwen2_vl
from visionbridge.export.families.base import Family
from visionbridge.export.families.wrapped import wrapped_family


def _wrapped(config: PreTrainedConfig) -> Family:
    return wrapped_family(config, ("qwen2_vl", "qwen2_5_vl"))


def ask(processor: ProcessorMixin, text: str, images: list[Image.Image]) -> Inputs:
    """Its processor gives each image its `visual_prompt_prefix` for a prompt, so the text is cut after each image."""
    processor, marker, results = copy.copy(processor), processor.image_token, list[Inputs]()
    *pieces, rest = text.split(marker)
    for index, (piece, image) in enumerate(zip(pieces, images, strict=True)):
        processor.visual_prompt_prefix = piece + marker + rest * (index == len(images) - 1)
        results.append(processor(images=[image], add_special_tokens=index == 0))
    ids = torch.cat([result["input_ids"] for result in results], dim=1)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == processor.tokenizer.convert_tokens_to_ids(marker)).int(),
        "image_grid_thw": torch.cat([result["image_grid_thw"] for result in results]),
    }


FAMILY = Family(
    model_types=("colqwen2",),
    tower_modules=("visual",),
    geometry=lambda processor, config: _wrapped(config.vlm_config).geometry(processor, config.vlm_config),
    layout=lambda processor, config: Layout(positions="mrope"),
    body=lambda model, geometry: _wrapped(model.config).body(model, geometry),
    pictures=qwen2_vl.pictures,
    ask=ask,
)
