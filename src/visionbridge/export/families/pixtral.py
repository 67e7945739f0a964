"""Mistral 3, Mistral Large 4 and Pixtral: rotary attention over a whole picture, with a break after each line."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs, Nested, image_features
from visionbridge.export.encoders import merged_patches, state_indices
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import Box


def _block(own: Any) -> merged_patches.RotaryBlock:
    part = own.attention
    layers = part.q_proj, part.k_proj, part.v_proj, part.o_proj
    return merged_patches.RotaryBlock(own, (own.attention_norm, own.ffn_norm), layers, own.feed_forward, part.num_heads)


class MergingProjector(nn.Module):
    def __init__(self, own: Any) -> None:
        super().__init__()
        merge = own.patch_merger.spatial_merge_size
        self.stands_for, self.patches, self.norm = [own], merge**2, own.norm
        # Its weights read each channel's patches side by side, and we have each patch's channels side by side.
        weight = own.patch_merger.merging_layer.weight.unflatten(1, (-1, merge**2)).transpose(1, 2).flatten(1)
        self.layers = nn.Sequential(merged_patches.linear(weight, None), own.linear_1, own.act, own.linear_2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(merged_patches.merged(self.norm(hidden), self.patches))


class Body(nn.Module):
    def __init__(self, vision: PreTrainedModel, projector: Any, chosen: int | Sequence[int], geometry: Box) -> None:
        super().__init__()
        self.merge = geometry.tile[0] // vision.patch_size
        self.chosen = state_indices(chosen, len(vision.transformer.layers))
        self.patches = merged_patches.PatchEmbedding(vision.patch_conv, vision.patch_conv, geometry.tile[0])
        self.norm, self.rotary = vision.ln_pre, merged_patches.rotary_module(vision)
        self.blocks = nn.ModuleList(map(_block, vision.transformer.layers[: max(self.chosen)]))
        self.projector = MergingProjector(projector) if hasattr(projector, "patch_merger") else projector

    def forward(self, pixels: Tensor, positions: Tensor, groups: Tensor | None = None) -> Tensor:
        states = [self.norm(self.patches(pixels))]
        rotary = merged_patches.rotary_tables(
            self.rotary, states[0], merged_patches.patch_positions(positions, self.merge)
        )
        for block in self.blocks:
            states.append(block(states[-1], *rotary))
        hidden = torch.cat([states[index] for index in self.chosen], dim=-1)
        return self.projector(hidden if groups is None else hidden.index_select(1, groups.flatten()))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Box:
    images, size = processor.image_processor, size_of(processor.image_processor.size)
    require_settings(images, do_resize=True, do_center_crop=False)
    require_settings(
        processor,
        patch_size=config.vision_config.patch_size,
        spatial_merge_size=getattr(config, "spatial_merge_size", 1),
    )
    if set(size) not in ({"longest_edge"}, {"width", "height"}):
        raise unsupported("size", size)
    side, edge = processor.patch_size * processor.spatial_merge_size, size.get("longest_edge")
    return Box((side, side), filter_of(images), (edge or size["width"], edge or size["height"]))


def features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    sizes = torch.as_tensor(inputs["image_sizes"])
    side = model.vision_tower.patch_size * getattr(model.config, "spatial_merge_size", 1)
    if sizes.tolist() != [[side, side]]:
        return image_features(model, inputs)
    # Mistral 3 fails on a call with only one token in it.
    twice = {"pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1), "image_sizes": sizes.repeat(2, 1)}
    return image_features(model, twice)[0][0]


FAMILY = Family(
    model_types=("mistral3", "mistral_large4"),
    encoders=("pixtral",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=geometry,
    layout=lambda processor, _: Layout("{rows}" + processor.image_end_token, line_break=processor.image_break_token),
    body=lambda model, rule: Body(
        model.vision_tower, model.multi_modal_projector, model.config.vision_feature_layer, rule
    ),
    processor_defaults=lambda config: {
        "patch_size": config.vision_config.patch_size,
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
    },
    features=features,
    settings=lambda processor: {"patch_size": processor.patch_size * processor.spatial_merge_size},
)
LLAVA_FAMILY = replace(FAMILY, model_types=("llava",))
