"""How a checkpoint's image processor turns 8-bit levels into the values that its tower sees."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import BaseImageProcessor


@dataclass(frozen=True)
class Normalization:
    """The tower sees `level * scale + shift`, for each of the three channels."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, images: "BaseImageProcessor") -> "Normalization":
        if hasattr(images, "data_config"):  # timm's
            factor, mean, std = 1 / 255, images.data_config["mean"], images.data_config["std"]
        else:
            factor = images.rescale_factor if images.do_rescale else 1.0
            mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
        mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
        return cls((factor / std).astype(np.float32), (-mean / std).astype(np.float32))
