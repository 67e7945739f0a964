"""LLaVA-NeXT: LLaVA's tower on the tiles of the best-fitting canvas, with a learned newline embedding."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.checks.reference import stacked
from visionbridge.export.families import llava
from visionbridge.export.processors import filter_of, size_of, unsupported
from visionbridge.geometry import BestFit


class Body(llava.Body):
    def __init__(self, model: PreTrainedModel, geometry: BestFit) -> None:
        super().__init__(model, geometry)
        self.newline = model.image_newline

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings = super().forward(pixels)
        return torch.cat([embeddings, self.newline.expand(embeddings.shape[0], 1, -1)], dim=1)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> BestFit:
    images, side = processor.image_processor, config.vision_config.image_size
    for name in "size", "crop_size":
        if set(size_of(getattr(images, name, None)).values()) - {side}:
            raise unsupported(name, size_of(getattr(images, name)))
    canvases = tuple((width, height) for height, width in images.image_grid_pinpoints)
    if list(map(list, images.image_grid_pinpoints)) != list(map(list, config.image_grid_pinpoints)) or any(
        edge % side for canvas in canvases for edge in canvas
    ):
        raise unsupported("image_grid_pinpoints", images.image_grid_pinpoints)
    return BestFit((side, side), filter_of(images), canvases, truncates=getattr(processor, "truncates", False))


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    whole, *tiles = stacked(inputs, images)
    return [*tiles, whole]


def tile_features(model: PreTrainedModel, inputs: Inputs) -> list[Tensor]:
    states, chosen = (
        model.vision_tower(**inputs, output_hidden_states=True).hidden_states,
        model.config.vision_feature_layer,
    )
    features = torch.cat([states[index] for index in ([chosen] if isinstance(chosen, int) else chosen)], dim=-1)
    first = 1 if model.config.vision_feature_select_strategy == "default" else 0
    return [model.multi_modal_projector(features[:, first:]), model.image_newline]


FAMILY = replace(
    llava.FAMILY,
    model_types=("llava_next",),
    tower_modules=(*llava.FAMILY.tower_modules, "image_newline"),
    geometry=geometry,
    body=Body,
    pictures=pictures,
    tile_features=tile_features,
)
