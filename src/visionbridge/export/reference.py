"""PyTorch's side of every comparison."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from visionbridge.export.processors import Normalization


@dataclass(frozen=True)
class Reference:
    """A model's own preprocessing and its own rows, with none of our code between them."""

    image_processor: Any
    model: Any
    features: Callable[[Any, Tensor], Any]
    """The model and `[tiles, 3, height, width]`, to the tiles' rows in order: one tensor, or several."""

    def pixel_values(self, image: Image.Image) -> Tensor:
        """`[tiles, 3, height, width]`, normalised."""
        values = self.image_processor(images=[image], return_tensors="pt")["pixel_values"]
        return values.reshape(-1, *values.shape[-3:])

    def levels(self, pixel_values: Tensor) -> np.ndarray:
        """The same pixels as our graph takes them: `[tiles, height, width, 3]`, uint8."""
        normalization = Normalization.of(self.image_processor)
        levels = (pixel_values.permute(0, 2, 3, 1).numpy() - normalization.shift) / normalization.scale
        return np.ascontiguousarray(levels.round().clip(0, 255), np.uint8)

    def normalized(self, levels: np.ndarray) -> Tensor:
        """The inverse of `levels`."""
        normalization = Normalization.of(self.image_processor)
        return torch.from_numpy(levels * normalization.scale + normalization.shift).permute(0, 3, 1, 2).contiguous()

    @torch.no_grad()
    def rows(self, pixel_values: Tensor) -> np.ndarray:
        """`[tiles, tokens, hidden]`. One tile at a time, which bounds memory."""
        tiles = []
        for tile in pixel_values.split(1):
            rows = self.features(self.model, tile.to(next(self.model.parameters(), tile).device))
            rows = rows if isinstance(rows, Tensor) else torch.cat(list(rows))
            tiles.append(rows.reshape(-1, rows.shape[-1]).float().cpu().numpy())
        return np.stack(tiles)
