"""Command A Vision: SigLIP over the tiles that hold the image, a pixel shuffle and a gated MLP."""

from torch import nn
from transformers import BaseImageProcessor, PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.export.encoders import Normed
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, unsupported
from visionbridge.export.processors.grids import tile_of
from visionbridge.geometry import ClosestScale


def geometry(images: BaseImageProcessor) -> ClosestScale:
    """The processor has a `min_patches`, and never uses it."""
    if len(set(tile := tile_of(images))) > 1:
        raise unsupported("size", dict(images.size))
    return ClosestScale(tile, filter_of(images), images.max_patches if images.crop_to_patches else 1)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    start, tile = processor.boi_token, "{rows}" + processor.img_line_break_token
    return Layout(start + tile + processor.eoi_token, tile, overview=tile + processor.eoi_token, grid_start=start)


FAMILY = Family(
    model_types=("cohere2_vision",),
    encoders=("siglip_vision_model",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: geometry(processor.image_processor),
    layout=layout,
    body=lambda model, geometry: nn.Sequential(
        Normed(model.vision_tower), model.multi_modal_projector, nn.Flatten(1, 2)
    ),
)
