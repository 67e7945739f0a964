"""Granite Docling 2: SigLIP over tiles and a pixel shuffle, with DeepStack embeddings from some of its layers."""

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs, Nested, image_features
from visionbridge.export.encoders import Layers
from visionbridge.export.families import idefics3
from visionbridge.export.families.base import Family
from visionbridge.export.processors import require_settings, unsupported
from visionbridge.export.processors.grids import closest_ratio
from visionbridge.geometry import ClosestRatio
from visionbridge.geometry.closest_ratio import Spreads

_LONGEST_SIDE = 16  # the tokenizer names no further row or column


def deepstack_layers(config: PreTrainedConfig) -> list[int]:
    vision = config.vision_config
    return [layer for layer in range(vision.num_hidden_layers) if layer in vision.deepstack_visual_indexes]


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: ClosestRatio) -> None:
        super().__init__()
        vision = model.vision_model
        self.encoder = Layers(vision, [*(layer + 1 for layer in deepstack_layers(model.config)), -1])
        self.norm, self.connector, self.tokens = vision.post_layernorm, vision.connector, model.image_seq_len

    def forward(self, pixels: Tensor) -> Tensor:
        *states, last = self.encoder(pixels)
        embeddings, deepstack = self.connector(self.norm(last), states)
        return torch.cat([layer.reshape(-1, self.tokens, layer.shape[1]) for layer in (embeddings, *deepstack)], dim=1)


def geometry(images: BaseImageProcessor) -> ClosestRatio:
    rule = replace(closest_ratio(images, images.crop_to_patches), longest_side=_LONGEST_SIDE)
    bounds = images.dense_min_aspect, images.dense_max_aspect, images.dense_max_scale
    wider_than, widest, scale = (max(float(bound), 0.0) for bound in bounds)
    if rule.most == 1 or not images.dense_max_patches or not (wider_than or scale):
        return rule
    if images.dense_max_patches < rule.fewest:
        raise unsupported("dense_max_patches", images.dense_max_patches)
    return replace(rule, spreads=Spreads(images.dense_max_patches, wider_than, widest, scale))


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    """As Idefics3's, but an image of one tile is written as a grid of one."""
    require_settings(processor, fine_route=False)
    single = f"{processor.fake_image_token}<row_1_col_1>{{rows}}\n"
    return replace(idefics3.layout(processor, config), single=single)


def features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    values = inputs["pixel_values"].reshape(1, -1, *inputs["pixel_values"].shape[-3:])
    return image_features(
        model, {"pixel_values": values, "pixel_attention_mask": values.new_ones(values.shape[:2]) > 0}
    )


FAMILY = Family(
    model_types=("granite_docling",),
    tower_modules=("vision_model", "density_router"),
    geometry=lambda processor, config: geometry(processor.image_processor),
    layout=layout,
    body=Body,
    features=features,
    deepstack=lambda config: len(deepstack_layers(config)),
)
