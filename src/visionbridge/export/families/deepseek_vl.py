"""DeepSeek-VL 1.3B: SigLIP over the image, fitted into one square, and an MLP."""

from torch import nn
from transformers import BaseImageProcessor

from visionbridge.export.encoders import Normed
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, unsupported
from visionbridge.export.processors.grids import tile_of
from visionbridge.geometry import FixedSize


def geometry(images: BaseImageProcessor) -> FixedSize:
    require_settings(images, do_pad=True)
    tile, (red, green, blue) = tile_of(images), images.background_color
    if not 1 <= images.min_size <= tile[0]:
        raise unsupported("min_size", images.min_size)
    return FixedSize(tile, filter_of(images), tile, (red, green, blue), least_edge=images.min_size)


FAMILY = Family(
    model_types=("deepseek_vl",),
    encoders=("siglip_vision_model",),
    tower_modules=("vision_model", "aligner"),
    geometry=lambda processor, config: geometry(processor.image_processor),
    body=lambda model, geometry: nn.Sequential(Normed(model.vision_model), model.aligner),
)
