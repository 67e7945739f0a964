"""Export of any encoder and projector, or of a projector alone."""

import copy
from collections.abc import Sequence

from PIL import Image
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedTokenizerBase, ProcessorMixin, ViTImageProcessor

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
    processor: BaseImageProcessor | ProcessorMixin | None = None,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    image_size: int | Size | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    placeholder: str = "<image>",
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export `projector(encoder(pixels))` to a bundle, and check it against PyTorch. The modules are not changed.

    Args:
        encoder: Takes normalised `[batch, 3, height, width]`. If it returns several things, the first is used.
        projector: Takes the encoder's result, and returns `[batch, tokens, hidden]`.
        out: The bundle's folder.
        processor: A transformers image processor. Without one, give `image_size`, `mean` and `std`.
        precision: Any of `fp16`, `bf16`, `int8` and `fp8`. FP32 is always exported too.
        calibration: A folder of typical images, which INT8 and FP8 need.
        image_size: One edge or `(width, height)`, for a bicubic resize.
        mean: Subtracted from pixels in the range 0 to 1: one number, or one for each channel.
        std: What they are then divided by.
        tokenizer: The LLM's tokenizer, with which the bundle can make prompts.
        placeholder: The token that stands for an image in a prompt.
        engine: Build a TensorRT engine for each precision, where this machine can.
        force: Replace a bundle that is already at `out`.

    Returns:
        The bundle that was written.

    Raises:
        GateError: A result differs from PyTorch's by more than its gate allows.
        VisionBridgeError: The modules cannot be traced, an option is wrong, or `out` cannot be written.
    """
    source = modules_source(encoder, projector, processor, image_size, mean, std, _language(tokenizer, placeholder))
    return export(lambda: source, out, precision, calibration, engine, force)


def modules_source(
    encoder: nn.Module,
    projector: nn.Module,
    processor: BaseImageProcessor | ProcessorMixin | None,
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
    tokenizer: PreTrainedTokenizerBase | None = None,
    placeholder: str = "<image>",
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export a projector alone to a bundle, with dynamic batch and token axes, and check it against PyTorch.

    Args:
        projector: From `[batch, tokens, vision_dim]` to `[batch, tokens or queries, llm_dim]`. It is not changed.
        out: The bundle's folder.
        vision_dim: The width of its input, if the module has no attribute of that name.
        precision: Any of `fp16`, `bf16`, `int8` and `fp8`. FP32 is always exported too.
        calibration: A `.npy` file of typical features, or a folder of them, which INT8 and FP8 need.
        tokenizer: The LLM's tokenizer, with which the bundle can make prompts.
        placeholder: The token that stands for an image in a prompt.
        engine: Build a TensorRT engine for each precision, where this machine can.
        force: Replace a bundle that is already at `out`.

    Returns:
        The bundle that was written.

    Raises:
        GateError: A result differs from PyTorch's by more than its gate allows.
        VisionBridgeError: The module cannot be traced, an option is wrong, or `out` cannot be written.
    """
    if not isinstance(vision_dim := vision_dim or getattr(projector, "vision_dim", None), int):
        raise VisionBridgeError("Pass `vision_dim`, the width of the features that the projector takes.")
    provenance = Source("memory", type(projector).__name__, "projector")
    source = ProjectorSource(provenance, Chain(projector), vision_dim, _language(tokenizer, placeholder))
    return export(lambda: source, out, precision, calibration, engine, force)


def _language(tokenizer: PreTrainedTokenizerBase | None, placeholder: str) -> Language | None:
    return None if tokenizer is None else Language(tokenizer, placeholder, Layout(), tokenizer.chat_template)
