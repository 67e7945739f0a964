"""What `Encoder.encode` returns."""

from dataclasses import dataclass
from typing import Any

Array = Any
"""A numpy array, or its CuPy twin on a GPU."""


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    embeddings: Array
    """`[tokens, hidden]`, float32. The caller owns it: nothing else reads or overwrites it."""
    grid: tuple[int, int] = (0, 0)
    """The rows and columns of tiles before the last tile, which is the whole image. (0, 0) if it was not split."""
