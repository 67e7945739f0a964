"""Reads a transformers image processor's settings. One that we do not implement is refused, never approximated."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torchvision
from PIL import Image
from transformers import BaseImageProcessor, LlavaImageProcessor, ProcessorMixin

from visionbridge.errors import VisionBridgeError, summary
from visionbridge.geometry import FixedSize, Geometry
from visionbridge.geometry.plans import Filter
from visionbridge.records import Size
from visionbridge.runtime.media.synthetic import scene

_FILTERS: dict[int, Filter] = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
    Image.Resampling.LANCZOS: "lanczos",
}
# Qwen's processors take these names too, but keep them under `size`.
_AREA_SETTINGS = {"min_pixels": "size.shortest_edge", "max_pixels": "size.longest_edge"}
# LLaVA's own code pads an image to a square and then gives it to one of these, whose `do_pad` means something else.
_PADDED_BY_LLAVA = "CLIPImageProcessor", "SiglipImageProcessor", "BitImageProcessor", "ViTImageProcessor"


@contextmanager
def using_processor() -> Iterator[None]:
    """A processor validates its settings only as it uses them, and then raises every kind of error."""
    try:
        yield
    except VisionBridgeError:
        raise
    except Exception as error:
        raise VisionBridgeError(
            f"The model's processor cannot be used: {summary(error).rstrip('.')}. Correct its settings, or borrow "
            "that of the model it was tuned from, with --processor-from."
        ) from error


def has_lanczos() -> bool:
    """Whether torchvision, and so transformers' default image processors, can resize with Lanczos."""
    return tuple(map(int, torchvision.__version__.split(".")[:2])) >= (0, 27)


def settings_of(images: BaseImageProcessor) -> dict[str, Any]:
    """The arguments that make an image processor like this one."""
    return {name: value for name, value in images.to_dict().items() if not name.endswith(("_type", "_class"))}


def with_overrides(processor: ProcessorMixin, overrides: Mapping[str, object]) -> ProcessorMixin:
    """A copy of the processor whose image processor has these settings. `size.longest_edge` names part of one."""
    if not overrides:
        return processor
    images = processor.image_processor
    if overrides.get("do_pad") and type(images).__name__.startswith(_PADDED_BY_LLAVA):
        images = LlavaImageProcessor(**settings_of(images) | {"do_center_crop": bool(images.do_center_crop)})
    settings = {name: value for name, value in settings_of(images).items() if name not in _AREA_SETTINGS}
    for key, value in overrides.items():
        if hasattr(images, "merge_size"):
            key = _AREA_SETTINGS.get(key, key)
        name, _, part = key.partition(".")
        if name not in settings and not (name in images.valid_kwargs.__annotations__ and hasattr(images, name)):
            raise VisionBridgeError(
                f"The image processor has no setting {name!r}. It has: {', '.join(sorted(settings))}."
            )
        if name.startswith("do_") and not isinstance(value, bool):
            raise VisionBridgeError(f"The processor setting {name} must be true or false, not {value!r}.")
        settings[name] = {**size_of(settings.get(name)), part: value} if part else value
    processor = copy.copy(processor)
    try:
        processor.image_processor = type(images)(**settings)
        processor.image_processor(images=[Image.new("RGB", (64, 48))])
    except Exception as error:  # it validates its settings only as it uses them
        raise VisionBridgeError(f"The image processor refuses {dict(overrides)}: {summary(error)}") from error
    return processor


def check_padding(overrides: Mapping[str, object], geometry: Geometry) -> None:
    if overrides.get("do_pad") and geometry.ignores_padding:
        raise VisionBridgeError("This model's image processor cannot pad to a square, so do_pad=true would do nothing.")


def unsupported(setting: str, value: object) -> VisionBridgeError:
    return VisionBridgeError(f"The image processor's setting {setting}={value!r} is not supported.")


def require_settings(processor: ProcessorMixin | BaseImageProcessor, **wanted: object) -> None:
    for name, value in wanted.items():
        found = getattr(processor, name, None)
        if (bool(found) if isinstance(value, bool) else found) != value:
            raise VisionBridgeError(f"The processor's setting {name}={found!r} is not supported: it must be {value!r}.")


def mean_colour(images: BaseImageProcessor) -> tuple[int, int, int]:
    red, green, blue = (int(mean * 255) for mean in images.image_mean)
    return red, green, blue


def size_of(setting: Any) -> dict[str, int]:
    size = {name: value for name, value in dict(setting or {}).items() if value is not None}
    if not all(isinstance(value, int) and value > 0 for value in size.values()):
        raise VisionBridgeError(f"The image processor's sizes must be positive whole numbers, not {size}.")
    return size


def filter_of(images: BaseImageProcessor) -> Filter:
    if images.resample not in _FILTERS:
        raise unsupported("resample", images.resample)
    return _FILTERS[images.resample]


def fixed_size(images: BaseImageProcessor) -> FixedSize:
    """The rule of CLIP's, SigLIP's, ViT's and LLaVA's processors."""
    size = size_of(images.size)
    if not images.do_resize:
        raise unsupported("do_resize", images.do_resize)
    resize: int | Size
    if set(size) == {"width", "height"}:
        tile = resize = size["width"], size["height"]
    elif set(size) == {"shortest_edge"}:
        resize = size["shortest_edge"]
        tile = resize, resize
    else:
        raise unsupported("size", size)

    fill = None
    if getattr(images, "do_pad", False):
        if hasattr(images, "pad_to_square"):
            fill = mean_colour(images)
        elif size_of(getattr(images, "pad_size", None)):  # without it, the images of a batch are padded to one size
            raise unsupported("pad_size", size_of(images.pad_size))
    if getattr(images, "do_center_crop", False):
        tile = size_of(images.crop_size)["width"], size_of(images.crop_size)["height"]
    elif isinstance(resize, int) and fill is None:
        raise unsupported("do_center_crop", False)
    pillow = getattr(images, "backend", None) == "pil"
    return FixedSize(tile, filter_of(images), resize, fill, tall_first=pillow and _pillow_resizes_tall_first())


def _pillow_resizes_tall_first() -> bool:
    tall = scene(40, 120, 0)
    return tall.resize((20, 60)) == tall.resize((40, 60)).resize((20, 60))


def timm_rule(images: BaseImageProcessor) -> FixedSize:
    """The rule of timm's transforms for evaluation."""
    settings = images.data_config
    (_, height, width), mode = settings["input_size"], settings.get("crop_mode") or "center"
    if mode not in ("center", "squash") or (mode == "center" and height != width):
        raise unsupported("crop_mode", mode)
    if settings["interpolation"] not in _FILTERS.values():
        raise unsupported("interpolation", settings["interpolation"])
    size = math.floor(width / settings["crop_pct"]), math.floor(height / settings["crop_pct"])
    resize = size[0] if mode == "center" else size
    return FixedSize((width, height), settings["interpolation"], resize, None, True, _pillow_resizes_tall_first())
