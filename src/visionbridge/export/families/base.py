"""What a model family must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import EndToken, Layout
from visionbridge.export.checks.reference import Calls
from visionbridge.export.processors.video import VideoSupport
from visionbridge.export.sources.base import Reader
from visionbridge.geometry import Geometry


@dataclass(frozen=True, kw_only=True)
class Family(Calls):
    model_types: tuple[str, ...]
    """`model_type` in the checkpoint's config."""
    encoders: tuple[str, ...] = ()
    """The same in its vision config, where a model type is used with several."""
    tower_modules: tuple[str, ...]
    """The base model's submodules and parameters that make up the tower."""
    geometry: Callable[[ProcessorMixin, PreTrainedConfig], Geometry]
    """From the processor and the config."""
    body: Callable[[PreTrainedModel, Any], nn.Module]
    """From the base model and the geometry: what is traced, from normalised pixels to `[batch, tokens, hidden]`.

    It takes `[batch, 3, height, width]`, or with a native rule `[batch, tokens, height, width, 3]`; then any tables.
    """
    layout: Callable[[ProcessorMixin, PreTrainedConfig], Layout] = lambda processor, config: Layout()
    placeholder: Callable[[ProcessorMixin], str] = lambda processor: str(processor.image_token)
    """The token that stands for one embedding."""
    marker: Callable[[ProcessorMixin], str] = lambda processor: str(getattr(processor, "image_token", ""))
    """What stands for an image in the chat template's text. If it is empty, the placeholder does."""
    end_token: Callable[[PreTrainedModel, ProcessorMixin], EndToken | None] = lambda model, processor: None
    """From the base model and the processor, if the projector also embeds the token that ends an image."""
    processor_defaults: Callable[[PreTrainedConfig], Mapping[str, Any]] = lambda config: {}
    """From the config: settings of the processor that earlier releases of transformers did not save."""
    spatial: bool = True
    """False if the embeddings are learned queries."""
    deepstack: Callable[[PreTrainedConfig], int] = lambda config: 0
    video: Callable[[ProcessorMixin, PreTrainedConfig, Any], VideoSupport] | None = None
    """From the processor, the config and the geometry. It raises for a setting that is not supported."""
    reader: Callable[[ProcessorMixin, PreTrainedConfig], Reader | None] = lambda processor, config: None
