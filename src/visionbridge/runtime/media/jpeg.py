"""Decodes JPEG so that a file which ends early is refused. Pillow fills the rest with grey if an end marker follows."""

import re

import numpy as np
import simplejpeg

END_MARKER = b"\xff\xd9"
_CUT_SHORT = re.compile("premature end of data segment|instead of RST")
_READ_AHEAD = 16  # bytes, which the decoder wants beyond the last block
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA
_NO_END = "Premature end of JPEG file"


def decode_jpeg(data: bytes, colours: str = "RGB", buffer: np.ndarray | None = None) -> np.ndarray | None:
    """Pillow's pixels, from the same library. None for a file that has some other fault, which Pillow may read past."""
    try:
        return simplejpeg.decode_jpeg(data, colours, buffer=buffer, strict=True)
    except ValueError as error:
        fault = str(error)
    # Some cameras and streams leave the marker out. With it, the decoder says whether the last scan is whole.
    if _NO_END in fault and not data.endswith(END_MARKER) and _has_every_scan(data):
        return decode_jpeg(data + END_MARKER, colours, buffer)
    if _NO_END in fault or _CUT_SHORT.search(fault):
        raise ValueError("the file is truncated, or its data is damaged")
    return None


def _has_every_scan(data: bytes) -> bool:
    """Whether the last bit of each coefficient of each component has begun to be sent."""
    position, components, sent = 2, 0, set[tuple[int, int]]()
    while (marker := _MARKER.search(data, position)) and data[marker.end() - 1] != END_MARKER[1]:
        kind, start = data[marker.end() - 1], marker.end()
        position = start + int.from_bytes(data[start : start + 2])
        segment = data[start + 2 : position]
        if kind in _FRAMES and len(segment) > 5:
            components = segment[5]
        elif kind == _SCAN and len(segment) > 3 and position < len(data) and not segment[-1] & 0xF:
            first, last = segment[-3:-1]
            sent |= {(component, index) for component in segment[1:-3:2] for index in range(first, last + 1)}
    return len(sent) >= 64 * components


def unended(data: bytes) -> bytes:
    """A baseline file with padding for its end marker, so that Pillow runs out of data unless every block is there."""
    return data.removesuffix(END_MARKER) + bytes(_READ_AHEAD)
