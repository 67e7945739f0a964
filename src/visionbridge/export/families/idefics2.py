"""Idefics2: SigLIP over a picture of any proportions, and a Perceiver resampler."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import Quarters


@torch.no_grad()
def _buckets(embeddings: Any, longest: int) -> Tensor:
    """`[last patch, patch]`: which of the table's positions along an edge each patch gets.

    The model is asked, since many patches lie exactly on a border, where only its own rounding decides.
    """
    table, patch, chosen = torch.zeros(longest, longest, dtype=torch.int32), embeddings.patch_size, []
    with embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: chosen.append(ids[0][0])):
        for count in range(1, longest + 1):
            embeddings(torch.zeros(1, 3, patch, count * patch), torch.ones(1, 1, count, dtype=torch.bool))
            table[count - 1, :count] = chosen.pop()
    return table


class Body(nn.Module):
    buckets: Tensor

    def __init__(self, model: PreTrainedModel, geometry: Quarters) -> None:
        super().__init__()
        vision, resampler, patch = model.vision_model, model.connector.perceiver_resampler, geometry.tile[0]
        own = vision.embeddings
        self.patches = merged_patches.PatchEmbedding(own.patch_embedding, own.patch_embedding, patch)
        self.table, self.side = own.position_embedding, own.num_patches_per_side
        self.register_buffer("buckets", _buckets(own, max(geometry.shortest_edge, geometry.longest_edge) // patch))
        self.layers, self.norm = vision.encoder.layers, vision.post_layernorm
        self.projection = model.connector.modality_projection
        self.latents, self.readers, self.last_norm = resampler.latents, resampler.layers, resampler.norm

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        places = (positions[-1] * len(self.buckets) + positions).flatten()
        rows, columns = self.buckets.flatten().index_select(0, places).reshape(-1, 2).unbind(1)
        hidden = self.patches(pixels) + self.table(rows * self.side + columns)
        for layer in self.layers:
            hidden = layer(hidden, None)
        context, latents = self.projection(self.norm(hidden)), self.latents.expand(pixels.shape[0], -1, -1)
        for layer in self.readers:
            latents = layer(latents, context)
        return self.last_norm(latents)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Quarters:
    images, patch = processor.image_processor, config.vision_config.patch_size
    require_settings(images, do_resize=True, do_pad=True)
    if set(size := size_of(images.size)) != {"shortest_edge", "longest_edge"} or size["shortest_edge"] < patch:
        raise unsupported("size", size)
    edges = size["shortest_edge"], size["longest_edge"]
    return Quarters((patch, patch), filter_of(images), *edges, bool(images.do_image_splitting))


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    single = f"{processor.fake_image_token}{{rows}}{processor.fake_image_token}"
    return Layout(single, single, overview=single, fence=processor.fake_image_token, spacing="after_fence")


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    padded = zip(inputs["pixel_values"][0], inputs["pixel_attention_mask"][0].long(), strict=True)
    return [values[:, : mask[:, 0].sum(), : mask[0].sum()] for values, mask in padded]


FAMILY = Family(
    model_types=("idefics2",),
    tower_modules=("vision_model", "connector"),
    geometry=geometry,
    layout=layout,
    body=Body,
    processor_defaults=lambda config: {"image_seq_len": config.perceiver_config.resampler_n_latents},
    pictures=pictures,
    spatial=False,
)
