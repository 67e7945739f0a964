"""DeepSeek-OCR 2: SAM, and then a small Qwen2 in which learned queries read the image one after another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.checkpoints.image_features import Inputs
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.encoders.sam import ByLength, Sam
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import TwoSquares

_SIDES = 12, 16  # of a tile and of the whole image, in merged patches: the model has queries for no others
_MERGE = 4
_LONGEST = 2 * _SIDES[1] ** 2
_TILING = {"crop_to_patches": True, "min_patches": 2, "max_patches": 6}


class SharedHeads(nn.Module):
    """A layer of keys or values, with each head repeated for the queries' heads that share it."""

    def __init__(self, layer: nn.Module, attention: Any) -> None:
        super().__init__()
        self.layer, self.width, self.repeats = layer, attention.head_dim, attention.num_key_value_groups

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden).unflatten(2, (-1, 1, self.width)).expand(-1, -1, -1, self.repeats, -1).flatten(2)


def _block(own: Any) -> merged_patches.RotaryBlock:
    part, norms = own.self_attn, (own.input_layernorm, own.post_attention_layernorm)
    layers = part.q_proj, SharedHeads(part.k_proj, part), SharedHeads(part.v_proj, part), part.o_proj
    return merged_patches.RotaryBlock(own, norms, layers, own.mlp, part.config.num_attention_heads)


def _causal_queries(sequence: Tensor, last_patch: Tensor, batch: int) -> merged_patches.Windows:
    """Every token sees the image, and a query also those before it. One window of a fixed length serves both sizes."""
    places = torch.arange(_LONGEST, device=sequence.device)
    seen = places <= torch.maximum(places, last_patch)[:, None]
    return merged_patches.Windows(torch.minimum(places, sequence[-1:])[None], sequence, seen.expand(batch, 1, -1, -1))


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: TwoSquares) -> None:
        super().__init__()
        vision, encoder = model.vision_tower, model.vision_tower.vision_encoder
        self.sam = Sam(vision.sam_encoder, [side * geometry.tile[0] for side in _SIDES])
        self.downsample, self.rotary, self.norm = vision.sam_encoder.proj, encoder.rotary_emb, encoder.norm
        self.queries = ByLength([vision.query_768_resolution.weight, vision.query_1024_resolution.weight])
        self.blocks = nn.ModuleList(map(_block, encoder.layers))
        self.projector, self.separator = model.multi_modal_projector, model.view_separator

    def forward(self, pixels: Tensor, positions: Tensor, square: Tensor) -> Tensor:
        batch, side, edge = pixels.shape[0], square.shape[0], pixels.shape[2]
        grid = pixels.index_select(1, square.flatten()).reshape(batch, side, side, edge, edge, 3)
        picture = grid.permute(0, 5, 1, 3, 2, 4).reshape(batch, 3, side * edge, side * edge)
        image, count = self.downsample(self.sam(picture)).flatten(2).transpose(1, 2), side * side
        hidden = torch.cat([image, self.queries(count).expand(batch, -1, -1)], dim=1)
        sequence = torch.arange(2 * count, device=pixels.device)
        cos, sin = merged_patches.rotary_tables(self.rotary, hidden, sequence)
        last_row = positions[-1:, 0].long()
        windows = _causal_queries(sequence, last_row * (last_row + 2), batch)
        for block in self.blocks:
            hidden = block(hidden, cos, sin, windows)
        embeddings = self.projector(self.norm(hidden[:, count:]))
        return torch.cat([embeddings, self.separator.expand(batch, 1, -1)], dim=1)


def settings(processor: ProcessorMixin) -> Mapping[str, Any]:
    """The processor tiles in this way, whatever its image processor says."""
    return _TILING | dict(getattr(processor, "images_kwargs", None) or {})


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> TwoSquares:
    images, tiling, encoder = processor.image_processor, settings(processor), config.vision_config.encoder_config
    if encoder.rope_parameters["rope_type"] != "default" or set(encoder.layer_types) != {"full_attention"}:
        raise VisionBridgeError("A vision encoder with scaled positions or sliding windows is not supported.")
    edge = config.vision_config.sam_config.patch_size * _MERGE
    require_settings(processor, patch_size=edge // _MERGE, downsample_ratio=_MERGE)
    require_settings(images, do_resize=True, tile_size=_SIDES[0] * edge)
    if (size := size_of(images.size)) != dict.fromkeys(("height", "width"), _SIDES[1] * edge):
        raise unsupported("size", size)
    if not tiling["crop_to_patches"] or tiling["max_patches"] < 2 or set(tiling) != set(_TILING):
        raise unsupported("images_kwargs", tiling)
    if not isinstance(fill := images.background_color, list | tuple) or len(fill) != 3:
        raise unsupported("background_color", fill)
    counts = tiling["min_patches"], tiling["max_patches"]
    return TwoSquares((edge, edge), filter_of(images), *_SIDES, *counts, (fill[0], fill[1], fill[2]))


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    return [*inputs.get("pixel_values_local", ()), *inputs["pixel_values"]]


FAMILY = Family(
    model_types=("deepseek_ocr2",),
    tower_modules=("vision_tower", "multi_modal_projector", "view_separator"),
    geometry=geometry,
    body=Body,
    settings=settings,
    pictures=pictures,
    picture_inputs=lambda picture, images: {"pixel_values": picture[None]},
    spatial=False,
)
