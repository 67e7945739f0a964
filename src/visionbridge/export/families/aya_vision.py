"""Aya Vision: SigLIP over tiles in the nearest proportions, a pixel shuffle and a gated MLP."""

from torch import Tensor
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.export.families import llava
from visionbridge.export.families.base import Family
from visionbridge.export.processors.grids import closest_ratio


class Body(llava.Body):
    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(pixels).flatten(1, 2)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    start, whole = processor.start_of_img_token, f"{processor.tile_global_token}{{rows}}{processor.end_of_img_token}"
    return Layout(start + whole, processor.tile_token + "_{number}{rows}", overview=whole, grid_start=start)


FAMILY = Family(
    model_types=("aya_vision",),
    encoders=("siglip_vision_model",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: closest_ratio(processor.image_processor, crop=True),
    layout=layout,
    placeholder=lambda processor: str(processor.img_patch_token),
    body=Body,
    settings=lambda processor: {"crop_to_patches": True},
)
