"""Llama 4: a rotary encoder over padded tiles, a pixel shuffle, an MLP and a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedModel

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders.merged_patches import RotaryBlock, linear
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, unsupported
from visionbridge.export.processors.grids import tile_of
from visionbridge.geometry import ClosestScale

# The processor normalises in bfloat16, which moves a value by up to half a level. This is its result for each level.
ROUNDED = ((torch.arange(256).bfloat16() * (1 / 255) - 0.5) / 0.5).float()


def rounded(pixels: Tensor, table: Tensor) -> Tensor:
    """From exactly normalised pixels to the processor's. A table serves where a runtime would drop a pair of casts."""
    levels = (pixels * 127.5 + 127.5).round().clamp(0, 255).to(torch.int32)
    return table.index_select(0, levels.flatten()).reshape(pixels.shape)


def block(own: Any) -> RotaryBlock:
    """The model rotates neighbouring channels of a head, and we its two halves, so queries and keys are reordered."""
    attention, heads = own.self_attn, own.self_attn.num_heads
    order = torch.arange(attention.embed_dim).reshape(heads, -1, 2).mT.flatten()
    query, key = (linear(layer.weight[order], layer.bias[order]) for layer in (attention.q_proj, attention.k_proj))
    norms = own.input_layernorm, own.post_attention_layernorm
    return RotaryBlock(own, norms, (query, key, attention.v_proj, attention.o_proj), own.mlp, heads)


class Body(nn.Module):
    levels: Tensor
    angles: Tensor

    def __init__(self, model: PreTrainedModel, geometry: ClosestScale) -> None:
        super().__init__()
        vision = model.vision_model
        patch, weight = vision.patch_size, vision.patch_embedding.linear.weight
        self.patches = nn.Conv2d(3, len(weight), patch, patch, bias=False)
        self.patches.weight = nn.Parameter(weight.detach().reshape(-1, 3, patch, patch))
        self.class_embedding, self.positions = vision.class_embedding, vision.positional_embedding_vlm
        self.first_norm, self.last_norm = vision.layernorm_pre, vision.layernorm_post
        self.blocks = nn.ModuleList(map(block, vision.model.layers))
        self.adapter, self.projector = vision.vision_adapter, model.multi_modal_projector
        turns = next(child.freqs_ci for child in vision.children() if hasattr(child, "freqs_ci"))[:, 0]
        self.register_buffer("angles", torch.stack([turns.real, turns.imag]).float())
        self.register_buffer("levels", ROUNDED.clone())

    def forward(self, pixels: Tensor) -> Tensor:
        batch = pixels.shape[0]
        hidden = self.patches(rounded(pixels, self.levels)).flatten(2).transpose(1, 2)
        hidden = self.first_norm(torch.cat([hidden, self.class_embedding.expand(batch, 1, -1)], dim=1) + self.positions)
        cos, sin = (table.expand(batch, -1, -1) for table in self.angles)
        for one in self.blocks:
            hidden = one(hidden, cos, sin)
        return self.projector(self.adapter(self.last_norm(hidden)[:, :-1]))


def geometry(images: BaseImageProcessor) -> ClosestScale:
    require_settings(images, resize_to_max_canvas=False, do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
    for name in "image_mean", "image_std":
        if (torch.tensor(getattr(images, name)) != 0.5).any():
            raise unsupported(name, getattr(images, name))
    return ClosestScale(tile_of(images), filter_of(images), images.max_patches, padded=True)


def features(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Not `get_image_features`, which in earlier releases of transformers leaves out the projector."""
    return model.multi_modal_projector(model.vision_model(inputs["pixel_values"].float()).last_hidden_state)


def tile_features(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    pixels = inputs["pixel_values"]
    return features(model, {"pixel_values": rounded(pixels, ROUNDED.to(pixels.device))})


FAMILY = Family(
    model_types=("llama4",),
    tower_modules=("vision_model", "multi_modal_projector"),
    geometry=lambda processor, config: geometry(processor.image_processor),
    layout=lambda processor, config: Layout(
        single="<|image_start|><|image|>{rows}<|image_end|>",
        grid_start="<|image_start|>",
        tile="{rows}",
        tile_separator="<|tile_x_separator|>",
        row_end="<|tile_y_separator|>",
        overview="<|image|>{rows}<|image_end|>",
    ),
    placeholder=lambda processor: "<|patch|>",
    body=Body,
    pictures=lambda inputs, images: inputs["pixel_values"].float().unbind(),
    features=features,
    tile_features=tile_features,
)
