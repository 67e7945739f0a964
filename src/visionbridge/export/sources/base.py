"""What an export works on, whether it came from a checkpoint or from the user's own modules."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from visionbridge.bundle import manifest
from visionbridge.bundle.manifest import Source
from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.bundle.text import EndToken, Layout
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.export.checks.reference import Reference
from visionbridge.geometry import Geometry
from visionbridge.runtime.media.synthetic import USUAL_QUESTION

if TYPE_CHECKING:
    from visionbridge.export.processors.video import VideoSupport


class PixelTower(nn.Module):
    """Takes uint8 pixels, which are a quarter of float32's bytes to upload, normalises them, and runs the body."""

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

    tokenizer: PreTrainedTokenizerBase
    placeholder: str
    layout: Layout
    chat_template: str | dict[str, str] | None = None
    """Of several, the one named `default` is used."""
    processor: ProcessorMixin | None = None
    """If there is one, its ids are what ours are gated on."""
    embedding: EmbeddingSample | None = None
    embedding_scale: float = 1.0
    marker: str | None = None
    end_token: EndToken | None = None


@dataclass(frozen=True)
class Reader:
    """The part of a tower that reads the prompt."""

    tokenizer: PreTrainedTokenizerBase
    longest: int


@dataclass(frozen=True)
class TowerSource:
    provenance: Source
    """What the manifest records as its `source`."""
    body: nn.Module
    reference: Reference
    language: Language | None
    spatial: bool = True
    deepstack: int = 0
    reader: Reader | None = None
    video: "VideoSupport | str" = "It was made from separate parts."
    """Or why there is none."""

    @property
    def geometry(self) -> Geometry:
        return self.reference.geometry

    @property
    def inputs(self) -> tuple[manifest.Tensor, ...]:
        shapes = self.geometry.graph_inputs() | ({"instruction": ("length",)} if self.reader else {})
        return tuple(
            manifest.Tensor(name, "uint8" if name == "pixels" else "int32", shape) for name, shape in shapes.items()
        )

    @property
    def module(self) -> nn.Module:
        return PixelTower(self.body, Normalization.of(self.reference.image_processor)).eval()

    def instruction(self, text: str = USUAL_QUESTION) -> tuple[int, ...] | None:
        return tuple(self.reader.tokenizer(text)["input_ids"][: self.reader.longest]) if self.reader else None


@dataclass(frozen=True)
class ProjectorSource:
    provenance: Source
    """What the manifest records as its `source`."""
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


ExportSource = TowerSource | ProjectorSource
