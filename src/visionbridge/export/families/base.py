"""What a model family must say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from visionbridge.bundle.manifest import Geometry, Layout, Size


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    """`model_type` in the checkpoint's config."""
    tower_modules: tuple[str, ...]
    """The base model's submodules that make up the tower."""
    geometry: Callable[[Any], Geometry]
    """From the image processor."""
    layout: Callable[[Any], Layout]
    """From the processor."""
    body: Callable[[Any, Size], nn.Module]
    """From the base model and the tile size: what is traced. `[tiles, 3, height, width]` to `[tiles, rows, hidden]`."""
    features: Callable[[Any, Tensor], Any]
    """The same tiles through the base model's own `get_image_features`."""
