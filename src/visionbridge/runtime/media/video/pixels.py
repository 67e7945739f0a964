"""Turns a decoded frame into upright RGB."""

import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame


class Turn(NamedTuple):
    """What makes a stored frame upright, in this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False


def turn_of(display_matrix: bytes | None) -> Turn:
    """The nearest quarter turn, with any mirroring. The matrix shows (x, y) at (ax + cy, bx + dy)."""
    if display_matrix is None:
        return Turn()
    a, b, _, c, d = struct.unpack_from("=5i", display_matrix)
    return Turn(True, b < 0, c < 0) if abs(b) + abs(c) > abs(a) + abs(d) else Turn(False, d < 0, a < 0)


class Converter:
    """It keeps its tables from frame to frame, and so belongs to one thread."""

    def __init__(self, stored_size: tuple[int, int], turn: Turn) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter, self._size, self._turn = VideoReformatter(), stored_size, turn

    def to_rgb(self, frame: "VideoFrame") -> np.ndarray:
        """By the frame's own matrix and range. A frame of another size is scaled to the video's."""
        # Chroma is interpolated only above 8 bits or at an odd height: bicubic and centred, in torchcodec.
        frame.chroma_location = 0
        rgb = self._reformatter.reformat(frame, *self._size, "rgb24", interpolation="BICUBIC", threads=1)
        pixels = rgb.to_ndarray()
        if not any(self._turn):
            return np.ascontiguousarray(pixels)
        whole = pixels.view("V3")[..., 0]  # numpy moves whole pixels over twice as fast as their channels
        whole = whole.T if self._turn.transposes else whole
        whole = whole[:: -1 if self._turn.flips_rows else 1, :: -1 if self._turn.flips_columns else 1]
        return whole.copy()[..., None].view(np.uint8)
