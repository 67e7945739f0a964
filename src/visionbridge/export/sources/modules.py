"""Export of any encoder and projector, or of a projector alone."""

import copy
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn
from transformers import ViTImageProcessor

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Source
from visionbridge.bundle.text import Layout
from visionbridge.errors import VisionBridgeError
from visionbridge.export.checks.reference import Calls, Reference
from visionbridge.export.pipeline import export
from visionbridge.export.processors.settings import fixed_size
from visionbridge.export.sources.base import Language, ProjectorSource, TowerSource
from visionbridge.records import Size


class Chain(nn.Module):
    """Float32 copies of the user's modules, one after another."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        for module in modules:
            if not isinstance(module, nn.Module):
                raise VisionBridgeError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
        self.parts = nn.ModuleList(copy.deepcopy(modules)).to("cpu").float()
        self.eval()

    def forward(self, hidden: Tensor) -> Tensor:
        for part in self.parts:
            output = part(hidden)
            # transformers' encoders return a record, whose first entry is the last hidden state.
            hidden = output if isinstance(output, Tensor) else output[0]
        return hidden[:, None] if hidden.ndim == 2 else hidden


def export_modules(
    encoder: nn.Module,
    projector: nn.Module,
    out: PathLike,
    processor: Any = None,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    image_size: int | Size | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    tokenizer: Any = None,
    placeholder: str = "<image>",
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export `projector(encoder(pixels))`, from `[batch, 3, height, width]` to `[batch, tokens, hidden]`.

    Say how images are prepared with a transformers image processor, or with `image_size` (width, height), `mean` and
    `std`, for a bicubic resize. With a transformers `tokenizer`, the bundle can make prompts too.
    """
    source = modules_source(encoder, projector, processor, image_size, mean, std, _language(tokenizer, placeholder))
    return export(lambda: source, out, precision, calibration, engine, force)


def modules_source(
    encoder: nn.Module,
    projector: nn.Module,
    processor: Any,
    image_size: int | Size | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    language: Language | None = None,
) -> TowerSource:
    described = [value is not None for value in (image_size, mean, std)]
    if any(described) if processor is not None else not all(described):
        raise VisionBridgeError(
            "Pass either an image processor as `processor`, or all of `image_size`, `mean` and `std`."
        )
    if image_size is not None:
        width, height = (image_size, image_size) if isinstance(image_size, int) else image_size
        size = {"width": width, "height": height}
        processor = ViTImageProcessor(size=size, resample=Image.Resampling.BICUBIC, image_mean=mean, image_std=std)
    images = getattr(processor, "image_processor", processor)
    body = Chain(encoder, projector)
    provenance = Source("memory", f"{type(encoder).__name__} + {type(projector).__name__}", "modules")
    spatial = getattr(projector, "queries", None) is None
    calls = Calls(features=lambda model, inputs: model(inputs["pixel_values"]))
    return TowerSource(provenance, body, Reference(images, body, fixed_size(images), calls), language, spatial)


def export_projector(
    projector: nn.Module,
    out: PathLike,
    vision_dim: int | None = None,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    tokenizer: Any = None,
    placeholder: str = "<image>",
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export a projector alone, from `[batch, tokens, vision_dim]` to `[batch, tokens, llm_dim]`, both axes dynamic.

    `vision_dim` is needed for a module that does not have it. `calibration` is a file or a folder of typical features.
    """
    if not isinstance(vision_dim := vision_dim or getattr(projector, "vision_dim", None), int):
        raise VisionBridgeError("Pass `vision_dim`, the width of the features that the projector takes.")
    provenance = Source("memory", type(projector).__name__, "projector")
    source = ProjectorSource(provenance, Chain(projector), vision_dim, _language(tokenizer, placeholder))
    return export(lambda: source, out, precision, calibration, engine, force)


def _language(tokenizer: Any, placeholder: str) -> Language | None:
    return None if tokenizer is None else Language(tokenizer, placeholder, Layout(), tokenizer.chat_template)
