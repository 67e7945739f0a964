"""What the headers inside an H.264 or HEVC packet say about it, without decoding it."""

import re
from collections.abc import Iterator

_START_CODE = re.compile(b"\0\0\1(?=..)", re.DOTALL)
_HOLE = bytes(8)
_H264_SLICE, _H264_IDR = 1, 5
_H264_ASIDES = 6, 9, 12  # SEI, a delimiter and filler, on which no later frame depends
_HEVC_UNREFERENCED = 0, 2, 4, 6, 8
_HEVC_IDR = 20  # the kind that has no leading frames
_HEVC_ASIDES = 35, 38, 39, 40, 62  # a delimiter, filler, SEI and Dolby Vision's metadata


class Bitstream:
    """For any other codec, every question is answered with no."""

    def __init__(self, decoder: str, parameters: bytes) -> None:
        self._decoder = decoder
        self._length_bytes = 0  # units have start codes, as in AVI, unless the parameters say otherwise
        self._top_layer = 0  # HEVC's highest temporal layer, counted from 1, where it is known
        if decoder == "h264" and len(parameters) > 4 and parameters[0] == 1:
            self._length_bytes = (parameters[4] & 3) + 1
        elif decoder == "hevc" and len(parameters) > 21 and parameters[:3] not in (b"\0\0\0", b"\0\0\1"):
            self._length_bytes, self._top_layer = (parameters[21] & 3) + 1, parameters[21] >> 3 & 7

    def is_unreferenced(self, packet: memoryview) -> bool:
        """Whether every other frame decodes the same without this one."""
        if self._decoder == "h264":
            units = [first for first, _ in self._headers(packet) if first & 31 not in _H264_ASIDES]
            return bool(units) and all(first == _H264_SLICE for first in units)  # so its nal_ref_idc is 0
        if self._decoder == "hevc" and self._top_layer:
            # HEVC marks a frame as unreferenced within its layer, and higher layers may still use it.
            kinds = [(first >> 1, second) for first, second in self._headers(packet) if first >> 1 not in _HEVC_ASIDES]
            return bool(kinds) and all(kind in _HEVC_UNREFERENCED and layer == self._top_layer for kind, layer in kinds)
        return False

    def is_closed(self, packet: memoryview) -> bool:
        """Whether this keyframe is an IDR frame, after which nothing refers to what came before."""
        if self._decoder == "h264":
            return any(first & 31 == _H264_IDR for first, _ in self._headers(packet))
        return self._decoder == "hevc" and any(first >> 1 == _HEVC_IDR for first, _ in self._headers(packet))

    def has_hole(self, packet: memoryview) -> bool:
        """Whether a slice holds a stretch of zeros, as an unfinished download leaves. No encoder writes one there."""
        if not self._length_bytes or _HOLE not in bytes(packet):
            return False
        slices = range(1, 6) if self._decoder == "h264" else range(32)
        return any(
            (unit[0] & 31 if self._decoder == "h264" else unit[0] >> 1) in slices and _HOLE in bytes(unit).rstrip(b"\0")
            for unit in self._units(packet)
        )

    def _headers(self, packet: memoryview) -> Iterator[tuple[int, int]]:
        return ((unit[0], unit[1]) for unit in self._units(packet))

    def _units(self, packet: memoryview) -> Iterator[memoryview]:
        """The NAL units or, with start codes, their headers. Lengths that do not add up give one of no known kind."""
        if not self._length_bytes:
            yield from (packet[code.end() : code.end() + 2] for code in _START_CODE.finditer(packet))
            return
        at = 0
        while at < len(packet):
            start = at + self._length_bytes
            at = start + int.from_bytes(packet[at:start])
            if not start + 2 <= at <= len(packet):
                yield memoryview(b"\xff\xff")
                return
            yield packet[start:at]
