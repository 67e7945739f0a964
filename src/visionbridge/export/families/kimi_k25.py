"""Kimi K2.5: rotary attention over a whole padded picture, with a learned table of positions stretched over it."""

from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import Padded


def _block(own: Any) -> merged_patches.RotaryBlock:
    part = own.attn
    layers = part.q_proj, part.k_proj, part.v_proj, part.proj
    return merged_patches.RotaryBlock(own, (own.norm1, own.norm2), layers, own.mlp, part.num_heads)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Padded) -> None:
        super().__init__()
        vision, self.merge = model.vision_tower, geometry.merge
        convolution, own = vision.patch_embed.proj, vision.patch_embed.pos_emb
        self.patches = merged_patches.PatchEmbedding(convolution, convolution, geometry.tile[0])
        self.table = merged_patches.PositionTable(own.position_embeddings.flatten(0, 1), "bicubic")
        self.rotary = merged_patches.rotary_module(vision)
        self.blocks, self.norm = nn.ModuleList(map(_block, vision.layers)), vision.final_layernorm
        self.projector = qwen2_vl.Merger(model.mm_projector, self.merge**2)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        patches = merged_patches.patch_positions(positions, self.merge)
        hidden = self.table(self.patches(pixels), patches)
        rotary = merged_patches.rotary_tables(self.rotary, hidden, patches)
        for block in self.blocks:
            hidden = block(hidden, *rotary)
        return self.projector(self.norm(hidden))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Padded:
    images, vision = processor.image_processor, config.vision_config
    require_settings(images, do_resize=True, patch_size=vision.patch_size)
    require_settings(vision, pos_emb_width=vision.pos_emb_height)
    if list(vision.merge_kernel_size) != [images.merge_size] * 2:
        raise unsupported("merge_size", images.merge_size)
    if set(size := size_of(images.size)) != {"max_height", "max_width"}:
        raise unsupported("size", size)
    patch, merge = images.patch_size, images.merge_size
    most, edge = images.max_patches * patch**2, size["max_height"] * patch
    return Padded((patch * merge, patch * merge), filter_of(images), most, longest_edge=edge, merge=merge)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Padded) -> NoReturn:
    raise VisionBridgeError("Kimi K2.5's tower attends across a video's frames, and the bundle's encodes each alone.")


FAMILY = Family(
    model_types=("kimi_k25",),
    tower_modules=("vision_tower", "mm_projector"),
    geometry=geometry,
    body=Body,
    pictures=merged_patches.pictures_from_lines,
    video=video,
)
