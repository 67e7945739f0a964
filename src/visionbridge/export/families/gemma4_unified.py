"""Gemma 4's unified model, which has no encoder: each merged patch is projected, and the LLM does the rest."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.export.families import gemma4
from visionbridge.geometry import Filled


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Filled) -> None:
        super().__init__()
        own = model.embed_vision
        self.patches = nn.Sequential(own.patch_ln1, own.patch_dense, own.patch_ln2)
        self.columns, self.rows = (nn.Embedding.from_pretrained(x.contiguous()) for x in own.pos_embedding.unbind(1))
        self.norm, self.projector = own.pos_norm, own.multimodal_embedder

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        places = self.rows(positions[:, 0]) + self.columns(positions[:, 1])
        return self.projector(self.norm(self.patches(pixels.flatten(2)) + places))


def _unpatched(values: Tensor, positions: Tensor, processor: Any) -> Tensor:
    return gemma4.unpatched(values, positions, processor.patch_size * processor.pooling_kernel_size)


FAMILY = replace(
    gemma4.FAMILY,
    model_types=("gemma4_unified",),
    tower_modules=("embed_vision",),
    body=Body,
    pictures=lambda inputs, images: _unpatched(inputs["pixel_values"], inputs["image_position_ids"], images).unbind(),
    frames=lambda inputs, videos: _unpatched(inputs["pixel_values_videos"], inputs["video_position_ids"], videos),
)
