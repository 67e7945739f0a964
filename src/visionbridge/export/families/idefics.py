"""Idefics, the open Flamingo: CLIP and a Perceiver resampler, whose output the LLM reads by gated cross-attention."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders import Layers
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import Geometry

_IMAGE, _FENCE = "<image>", "<fake_token_around_image>"


def _attend(own: Any, context: Tensor, latents: Tensor) -> Tensor:
    """The resampler's attention, which it spells out in a form that is not fused."""
    latents = own.latents_layer_norm(latents)
    both = torch.cat([own.context_layer_norm(context), latents], dim=1)
    parts = own.q_proj(latents), own.k_proj(both), own.v_proj(both)
    query, key, value = (part.unflatten(2, (own.n_heads, -1)).transpose(1, 2) for part in parts)
    if own.qk_layer_norms:
        query, key = own.q_layer_norm(query), own.k_layer_norm(key)
    return own.output_proj(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Geometry) -> None:
        super().__init__()
        self.encoder, self.resampler = Layers(model.vision_model), getattr(model, "perceiver_resampler", None)

    def forward(self, pixels: Tensor) -> Tensor:
        (context,) = self.encoder(pixels)
        if self.resampler is None:
            return context
        latents = self.resampler.latents.expand(pixels.shape[0], -1, -1)
        for attention, mlp in self.resampler.blocks:
            latents = latents + _attend(attention, context, latents)
            latents = latents + mlp(latents)
        return self.resampler.layer_norm(latents)


def features(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Run the tower directly, since this model has no `get_image_features`."""
    hidden = model.vision_model(inputs["pixel_values"]).last_hidden_state
    return model.perceiver_resampler(hidden) if model.config.use_resampler else hidden


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    start = processor.tokenizer.bos_token
    return Layout(_FENCE + _IMAGE + _FENCE, fence=_FENCE, spacing="trimmed", start=start, place="cross_attention")


def ask(processor: ProcessorMixin, text: str, images: list[Image.Image]) -> Inputs:
    first, *rest = text.split(_IMAGE)
    parts = [first, *(part for pair in zip(images, rest, strict=True) for part in pair)]
    return processor(text=[[part for part in parts if not isinstance(part, str) or part.strip(" ")]])


FAMILY = Family(
    model_types=("idefics",),
    tower_modules=("vision_model", "perceiver_resampler"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    layout=layout,
    body=Body,
    placeholder=lambda processor: _IMAGE,
    spatial=False,
    features=features,
    ask=ask,
)
