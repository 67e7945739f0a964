"""What an export works on, whether it came from a checkpoint or from the user's own modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.bundle import manifest
from visionbridge.bundle.manifest import Geometry, Layout, Source
from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.export.processors import Normalization
from visionbridge.export.reference import Reference


class PixelTower(nn.Module):
    """`[batch, height, width, 3]` uint8 in, so that a quarter of the bytes cross the bus, and rows out."""

    scale: Tensor
    shift: Tensor

    def __init__(self, body: nn.Module, normalization: Normalization) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("scale", torch.tensor(normalization.scale))
        self.register_buffer("shift", torch.tensor(normalization.shift))

    def forward(self, pixels: Tensor) -> Tensor:
        # The cast comes first: TensorRT can do nothing else with uint8.
        return self.body((pixels.to(self.scale.dtype) * self.scale + self.shift).permute(0, 3, 1, 2))


@dataclass(frozen=True)
class Language:
    """How images enter the prompt."""

    tokenizer: Any
    placeholder: str
    layout: Layout
    chat_template: str | None = None
    processor: Any = None
    """If there is one, its ids are what ours are gated on."""
    embedding: EmbeddingSample | None = None


@dataclass(frozen=True)
class ImageSubject:
    source: Source
    body: nn.Module
    """`[tiles, 3, height, width]`, normalised, to `[tiles, tokens, hidden]`."""
    geometry: Geometry
    reference: Reference
    language: Language | None

    @property
    def input(self) -> manifest.Tensor:
        return manifest.Tensor("pixels", "uint8", ("batch", self.geometry.tile[1], self.geometry.tile[0], 3))

    @property
    def module(self) -> nn.Module:
        return PixelTower(self.body, Normalization.of(self.reference.image_processor)).eval()


@dataclass(frozen=True)
class ProjectorSubject:
    source: Source
    module: nn.Module
    """`[batch, tokens, width]` to `[batch, tokens or queries, hidden]`."""
    width: int
    language: Language | None
    geometry: None = None

    @property
    def input(self) -> manifest.Tensor:
        return manifest.Tensor("features", "float32", ("batch", "tokens", self.width))


Subject = ImageSubject | ProjectorSubject
