"""PaddleOCR-VL: SigLIP over a whole picture, with its table of positions stretched and with rotary attention."""

from typing import Any

from msgspec.structs import replace
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.export.families.base import Family
from visionbridge.export.processors import require_settings
from visionbridge.geometry import Area


def _block(own: Any) -> merged_patches.RotaryBlock:
    part = own.self_attn
    layers = part.q_proj, part.k_proj, part.v_proj, part.out_proj
    return merged_patches.RotaryBlock(own, (own.layer_norm1, own.layer_norm2), layers, own.mlp, part.num_heads)


def body(model: PreTrainedModel, geometry: Area) -> nn.Module:
    vision, own = model.visual.vision_model, model.visual.vision_model.embeddings
    if own.interpolation_align_corners:  # as in 5.17 to 5.19, so the gates would hold us to wrong embeddings
        raise VisionBridgeError(
            "This transformers stretches PaddleOCR-VL's table of positions wrongly. Run: pip install -U transformers"
        )
    return merged_patches.RotaryTower(
        merged_patches.PatchEmbedding(own.patch_embedding, own.patch_embedding, geometry.tile[0]),
        merged_patches.PositionTable(own.position_embedding.weight, own.interpolation_mode),
        merged_patches.rotary_module(vision.encoder),
        map(_block, vision.encoder.layers),
        nn.Sequential(vision.post_layernorm, qwen2_vl.Merger(model.projector, geometry.merge**2)),
        geometry.merge,
    )


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    require_settings(processor.image_processor, temporal_patch_size=1)
    return replace(qwen2_vl.geometry(processor, config), enlarge="rounded")


FAMILY = Family(
    model_types=("paddleocr_vl",),
    tower_modules=("visual", "projector"),
    geometry=geometry,
    layout=lambda processor, config: Layout(positions="mrope"),
    body=body,
    pictures=merged_patches.pictures_from_lines,
)
