"""HunyuanVL: a ViT over a whole picture, with a learned newline after each line and a learned opening and closing."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs, image_features, joined
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.export.families.base import Family
from visionbridge.export.processors import require_settings
from visionbridge.geometry import Area


def _block(own: Any) -> merged_patches.RotaryBlock:
    part = own.self_attn
    layers = part.q_proj, part.k_proj, part.v_proj, part.o_proj
    return merged_patches.RotaryBlock(own, (own.layer_norm1, own.layer_norm2), layers, own.mlp, part.num_heads)


class Body(nn.Module):
    marks: Tensor
    """The opening, the newline and the closing, which are the same for every picture."""

    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__()
        vision, self.merge = model.vision_tower, geometry.merge
        own, merger = vision.embeddings, vision.patch_merger
        self.patches = merged_patches.PatchEmbedding(own.patch_embedding, own.patch_embedding, geometry.tile[0])
        self.table = merged_patches.PositionTable(own.position_embedding.weight[1:], own.config.interpolate_mode)
        self.blocks, self.norm = nn.ModuleList(map(_block, vision.layers)), merger.before_rms
        first, second = map(merged_patches.linear_over_squares, (merger.proj_conv, merger.proj_out))
        self.projector = nn.Sequential(first, merger.proj_act, second, merger.mlp, merger.after_rms)
        marks = torch.stack([merger.image_begin, merger.mlp(merger.image_newline), merger.image_end])
        self.register_buffer("marks", merger.after_rms(marks).detach())

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden = self.table(self.patches(pixels), merged_patches.patch_positions(positions, self.merge))
        for block in self.blocks:
            hidden = block(hidden)
        embeddings = self.projector(merged_patches.merged(self.norm(hidden), self.merge**2))
        return torch.cat([embeddings, self.marks.expand(embeddings.shape[0], -1, -1)], dim=1)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    require_settings(processor, cat_extra_token=True)
    require_settings(processor.image_processor, temporal_patch_size=1, spatial_patch_size=1)
    return replace(qwen2_vl.geometry(processor, config), filter="bicubic", lined=True)  # it ignores `resample`


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    if (axes := len(config.text_config.rope_parameters.get("mrope_section") or ())) != 4:
        raise VisionBridgeError(f"A HunyuanVL whose LLM has {axes} axes of positions is not supported: it must have 4.")
    return Layout(processor.image_start_token + "{rows}" + processor.image_end_token, positions="xdrope")


def in_graph_order(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """The merged patches' embeddings, and then the opening, the newline and the closing."""
    embeddings = joined(image_features(model, inputs))
    rows = int(inputs["image_grid_thw"][0, 1]) // model.config.vision_config.spatial_merge_size
    lines = embeddings[1:-1].unflatten(0, (rows, -1))
    return torch.cat([lines[:, :-1].flatten(0, 1), embeddings[[0, -2, -1]]])


FAMILY = Family(
    model_types=("hunyuan_vl",),
    tower_modules=("vision_tower",),
    geometry=geometry,
    layout=layout,
    marker=lambda processor: processor.image_start_token + processor.image_token + processor.image_end_token,
    body=Body,
    pictures=merged_patches.pictures_from_lines,
    tile_features=in_graph_order,
)
