"""LFM2-VL: SigLIP 2 over a picture of any proportions, with square tiles beside it for a large image."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings
from visionbridge.geometry import Adaptive

_RATIO_LIMIT = 1000  # the processor has none, and an engine needs a bound on a picture's tokens


class Positions(nn.Module):
    """The square table of positions, resampled to a picture's patches bilinearly and with antialiasing."""

    table: Tensor

    def __init__(self, own: Any, merge: int) -> None:
        super().__init__()
        self.side, self.merge = own.position_embedding_size, merge
        self.register_buffer("table", own.position_embedding.weight.detach().T.contiguous())

    def forward(self, positions: Tensor) -> Tensor:
        scale = self.side / ((positions[-1:] + 1) * self.merge).float()
        centres = (merged_patches.patch_positions(positions, self.merge).float() + 0.5) * scale - 0.5
        entries = torch.arange(self.side, dtype=torch.float32, device=positions.device)[:, None, None]
        weights = (1 - (entries - centres).abs() / scale.clamp(min=1)).relu()
        rows, columns = (weights / weights.sum(0, keepdim=True)).unbind(2)
        # With the table on the left, this is not a linear layer, and so is never quantized.
        return (self.table @ (rows[:, None] * columns).flatten(0, 1).to(self.table.dtype)).T


class Projector(nn.Module):
    def __init__(self, own: Any) -> None:
        super().__init__()
        self.stands_for, self.patches = [own], own.factor**2
        self.layers = nn.Sequential(own.layer_norm or nn.Identity(), own.linear_1, own.act, own.linear_2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(merged_patches.merged(hidden, self.patches))


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Adaptive) -> None:
        super().__init__()
        vision = model.vision_tower
        self.patch, self.patches = vision.config.patch_size, vision.embeddings.patch_embedding
        self.positions = Positions(vision.embeddings, geometry.merge)
        self.layers, self.norm = vision.encoder.layers, vision.post_layernorm
        self.projector = Projector(model.multi_modal_projector)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden = self.patches(merged_patches.patches_of(pixels, self.patch)) + self.positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, None)
        return self.projector(self.norm(hidden))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Adaptive:
    images, patch, merge = processor.image_processor, config.vision_config.patch_size, config.downsample_factor
    require_settings(images, do_resize=True, do_pad=True, encoder_patch_size=patch, downsample_factor=merge)
    edge, most = patch * merge, images.max_image_tokens
    tiles = images.max_tiles if images.do_image_splitting else 1
    side, rest = divmod(images.tile_size, edge)
    if images.do_image_splitting:
        # With one tile, the processor miscounts its tokens. With more than two, ties follow the order of a Python set.
        require_settings(images, min_tiles=min(tiles, 2))
        if rest:
            raise VisionBridgeError(f"The processor's tile_size={images.tile_size} must be a multiple of {edge}.")
    return Adaptive(
        (edge, edge),
        filter_of(images),
        least=images.min_image_tokens,
        most=most,
        limit=max(math.isqrt(most * _RATIO_LIMIT) + 1, 2 * most, side**2),
        side=side,
        most_tiles=tiles,
        split_above=max(int(most * edge**2 * images.max_pixels_tolerance), 1),
        overview=bool(images.use_thumbnail),
        merge=merge,
    )


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    if not getattr(processor, "use_image_special_tokens", True):
        return Layout()
    start, end = processor.image_start_token, processor.image_end_token
    thumbnail = processor.image_thumbnail_token if processor.image_processor.use_thumbnail else ""
    tile, overview = "<|img_row_{row}_col_{column}|>{rows}", f"{thumbnail}{{rows}}{end}"
    return Layout(f"{start}{{rows}}{end}", tile, overview=overview, grid_start=start, uneven=True)


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    patch, padded = (
        images.encoder_patch_size,
        zip(inputs["pixel_values"], inputs["spatial_shapes"].tolist(), strict=True),
    )
    grids = (values[: down * across].reshape(down, across, patch, patch, 3) for values, (down, across) in padded)
    return [grid.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2) for grid in grids]


def picture_inputs(picture: Tensor, images: BaseImageProcessor) -> Inputs:
    patch = images.encoder_patch_size
    grid = picture.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).permute(1, 3, 2, 4, 0)
    values = grid.flatten(2).flatten(0, 1)[None]
    mask = torch.ones(values.shape[:2], dtype=torch.int32)
    return {"pixel_values": values, "spatial_shapes": torch.tensor([grid.shape[:2]]), "pixel_attention_mask": mask}


FAMILY = Family(
    model_types=("lfm2_vl",),
    encoders=("siglip2_vision_model",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=geometry,
    layout=layout,
    body=Body,
    pictures=pictures,
    picture_inputs=picture_inputs,
    ask=lambda processor, text, images: processor(text=[text], images=[images], add_special_tokens=True),
)
