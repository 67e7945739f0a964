"""What an export works on, whether it came from a checkpoint or from the user's own modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.bundle import manifest
from visionbridge.bundle.manifest import Source
from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.bundle.rules import Area, Geometry, Native
from visionbridge.bundle.text import Layout
from visionbridge.export.processors import Normalization
from visionbridge.export.reference import Reference
from visionbridge.runtime.drawings import USUAL_QUESTION


class PixelTower(nn.Module):
    """uint8 in, so that a quarter of the bytes cross the bus, and rows out."""

    scale: Tensor
    shift: Tensor

    def __init__(self, body: nn.Module, normalization: Normalization) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("scale", torch.tensor(normalization.scale))
        self.register_buffer("shift", torch.tensor(normalization.shift))

    def forward(self, pixels: Tensor, *tables: Tensor) -> Tensor:
        # The cast comes first: TensorRT can do nothing else with uint8.
        values = pixels.to(self.scale.dtype) * self.scale + self.shift
        return self.body(values.permute(0, 3, 1, 2) if values.ndim == 4 else values, *tables)


@dataclass(frozen=True)
class Language:
    """How images enter the prompt."""

    tokenizer: Any
    placeholder: str
    layout: Layout
    chat_template: str | dict[str, str] | None = None
    """Of several, the one named `default` is used."""
    processor: Any = None
    """If there is one, its ids are what ours are gated on."""
    embedding: EmbeddingSample | None = None
    embedding_scale: float = 1.0
    marker: str | None = None


@dataclass(frozen=True)
class Reader:
    """The part of a tower that reads the prompt."""

    tokenizer: Any
    longest: int


@dataclass(frozen=True)
class ImageSubject:
    source: Source
    body: nn.Module
    reference: Reference
    language: Language | None
    spatial: bool = True
    deepstack: int = 0
    reader: Reader | None = None

    @property
    def geometry(self) -> Geometry:
        return self.reference.geometry

    @property
    def inputs(self) -> tuple[manifest.Tensor, ...]:
        rule = self.geometry
        tables: dict[str, tuple[str | int, ...]] = {"cells": ("tokens", 2)} if isinstance(rule, Native) else {}
        if isinstance(rule, Area) and rule.window:
            tables |= {"members": ("windows", rule.window**2), "slots": ("tokens",)}
        if self.reader:
            tables["instruction"] = ("length",)
        leading = ("batch", "tokens") if isinstance(rule, Native) else ("batch",)
        pixels = manifest.Tensor("pixels", "uint8", (*leading, rule.tile[1], rule.tile[0], 3))
        return pixels, *(manifest.Tensor(name, "int32", shape) for name, shape in tables.items())

    @property
    def module(self) -> nn.Module:
        return PixelTower(self.body, Normalization.of(self.reference.image_processor)).eval()

    def instruction(self, text: str = USUAL_QUESTION) -> tuple[int, ...] | None:
        return tuple(self.reader.tokenizer(text)["input_ids"][: self.reader.longest]) if self.reader else None


@dataclass(frozen=True)
class ProjectorSubject:
    source: Source
    module: nn.Module
    """`[batch, tokens, width]` to `[batch, tokens or queries, hidden]`."""
    width: int
    language: Language | None
    geometry: None = None
    spatial: bool = False
    deepstack: int = 0
    reader: None = None

    @property
    def inputs(self) -> tuple[manifest.Tensor, ...]:
        return (manifest.Tensor("features", "float32", ("batch", "tokens", self.width)),)


Subject = ImageSubject | ProjectorSubject
