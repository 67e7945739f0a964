"""Qwen2-VL: rotary attention over a whole picture of any size, and an MLP over each 2 x 2 patches."""

from typing import Any

from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import Area

_RATIO_LIMIT = 200  # the processor's


class Merger(nn.Module):
    """The model's own merger folds the batch into the tokens, which hides its layers from quantization."""

    def __init__(self, own: Any, patches: int) -> None:
        super().__init__()
        self.stands_for, self.patches = [own], patches
        self.norm, *layers = own.children()
        self.mlp = nn.Sequential(*layers)
        self.norm_first = not getattr(own, "use_postshuffle_norm", False)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.norm_first:
            return self.mlp(merged_patches.merged(self.norm(hidden), self.patches))
        return self.mlp(self.norm(merged_patches.merged(hidden, self.patches)))


def _block(own: Any) -> merged_patches.RotaryBlock:
    attention = own.attn
    qkv = map(merged_patches.linear, attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3))
    return merged_patches.RotaryBlock(own, (own.norm1, own.norm2), (*qkv, attention.proj), own.mlp, attention.num_heads)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__()
        vision = model.visual
        self.merge = vision.spatial_merge_size
        self.patches = merged_patches.PatchEmbedding(vision.patch_embed, vision.patch_embed.proj, geometry.tile[0])
        self.rotary = merged_patches.rotary_module(vision)
        self.blocks = nn.ModuleList(map(_block, vision.blocks))
        self.merger = Merger(vision.merger, self.merge**2)

    def start(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden = self.patches(pixels)
        return hidden, merged_patches.rotary_tables(
            self.rotary, hidden, merged_patches.patch_positions(positions, self.merge)
        )

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden, rotary = self.start(pixels, positions)
        for block in self.blocks:
            hidden = block(hidden, *rotary)
        return self.merger(hidden)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    images, vision = processor.image_processor, config.vision_config
    require_settings(images, do_resize=True, patch_size=vision.patch_size, merge_size=vision.spatial_merge_size)
    if set(size := size_of(images.size)) != {"shortest_edge", "longest_edge"}:
        raise unsupported("size", size)
    side = images.patch_size * images.merge_size
    bounds = size["shortest_edge"], size["longest_edge"], _RATIO_LIMIT
    return Area((side, side), filter_of(images), *bounds, merge=images.merge_size)


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    _, down, across = inputs["image_grid_thw"][0].tolist()
    values, patch, merge = inputs["pixel_values"], images.patch_size, images.merge_size
    first_frame = values.reshape(down // merge, across // merge, merge, merge, 3, -1, patch, patch)[..., 0, :, :]
    return [first_frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, down * patch, across * patch)]


FAMILY = Family(
    model_types=("qwen2_vl",),
    tower_modules=("visual",),
    geometry=geometry,
    layout=lambda processor, config: Layout(positions="mrope"),
    body=Body,
    pictures=pictures,
)
