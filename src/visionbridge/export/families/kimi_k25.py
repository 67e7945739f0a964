"""Kimi K2.5: rotary attention over a whole padded picture, with a learned table of positions stretched over it."""

from typing import Any, NoReturn

from torch import nn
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


def body(model: PreTrainedModel, geometry: Padded) -> nn.Module:
    vision, own = model.vision_tower, model.vision_tower.patch_embed
    return merged_patches.RotaryTower(
        merged_patches.PatchEmbedding(own.proj, own.proj, geometry.tile[0]),
        merged_patches.PositionTable(own.pos_emb.position_embeddings.flatten(0, 1), "bicubic"),
        merged_patches.rotary_module(vision),
        map(_block, vision.layers),
        nn.Sequential(vision.final_layernorm, qwen2_vl.Merger(model.mm_projector, geometry.merge**2)),
        geometry.merge,
    )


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
    body=body,
    pictures=merged_patches.pictures_from_lines,
    video=video,
)
