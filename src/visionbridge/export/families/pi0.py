"""pi0 and pi0.5: PaliGemma reads a robot's cameras and its task, and a second transformer gives the actions.

The processor pads a picture after normalising it, with zeros. That is a level of 127.5, which 8 bits cannot hold. So we
pad with a colour within half a level of it, and the tower turns each whole line of that colour into zeros.
"""

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.image_features import Inputs, Nested, image_features
from visionbridge.checkpoints.wrappers import require_policies
from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import paligemma
from visionbridge.export.families.base import Family
from visionbridge.export.families.wrapped import wrapped_family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import FixedSize, Geometry

_FILL = 127, 128, 127  # not a grey, which a picture's own lines may well be
_NORMALISED_FILL = [level / 127.5 - 1 for level in _FILL]
_HALF_A_LEVEL = 1 / 255


class ZeroPadding(nn.Module):
    fill: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fill", torch.tensor(_NORMALISED_FILL)[:, None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        distance = (pixels - self.fill).abs()
        nearest_line = torch.minimum(distance.amax((1, 2), keepdim=True), distance.amax((1, 3), keepdim=True))
        return pixels * (nearest_line > _HALF_A_LEVEL).to(pixels.dtype)


def body(model: PreTrainedModel, geometry: FixedSize) -> nn.Module:
    tower = paligemma.FAMILY.body(model, geometry)
    return tower if geometry.corner_fill is None else nn.Sequential(ZeroPadding(), tower)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Geometry:
    require_policies()
    if type(processor).__name__ != (own := f"{config.model_type.upper()}Processor"):
        raise VisionBridgeError(
            f"This model needs a {own}, and was given a {type(processor).__name__}. Load one with "
            f"{own}.from_pretrained, and save it beside the model."
        )
    images, wrapped = processor.image_processor, wrapped_family(config.vlm_config, ("paligemma",))
    if "max_width" not in (size := size_of(images.size)):  # PaliGemma's own image processor
        return wrapped.geometry(processor, config.vlm_config)
    require_settings(images, do_resize=True, do_center_crop=False, do_pad=True, do_rescale=True, do_normalize=True)
    require_settings(images, rescale_factor=1 / 255)
    for name in "image_mean", "image_std":
        if not (torch.tensor(getattr(images, name)) == 0.5).all():
            raise unsupported(name, getattr(images, name))
    tile = size["max_width"], size["max_height"]
    if size_of(images.pad_size) != {"width": tile[0], "height": tile[1]}:
        raise unsupported("pad_size", size_of(images.pad_size))
    return FixedSize(tile, filter_of(images), tile, corner_fill=_FILL)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    first = processor.tokenizer.bos_token
    if config.model_type == "pi0":
        return Layout(after_images=first, end="\n", place="front", attention="prompt")
    return Layout(
        spacing="one_line", after_images=f"{first}Task: ", end=";\nAction: ", place="front", attention="prompt"
    )


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    (values,) = inputs["pixel_values"]
    if "max_width" not in size_of(images.size):
        return [values]
    return [torch.where(values == 0, torch.tensor(_NORMALISED_FILL)[:, None, None], values)]


def tile_features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    values = inputs["pixel_values"]
    return image_features(model, {"pixel_values": ZeroPadding().to(values.device)(values)})


def ask(processor: ProcessorMixin, text: str, images: list[Image.Image]) -> Inputs:
    inputs = processor(images=[images], text=[text], padding=False)
    return {**inputs, "token_type_ids": torch.zeros_like(inputs["input_ids"])}  # as the model makes them


FAMILY = Family(
    model_types=("pi0", "pi05"),
    tower_modules=paligemma.FAMILY.tower_modules,
    geometry=geometry,
    layout=layout,
    body=body,
    pictures=pictures,
    tile_features=tile_features,
    ask=ask,
)
