"""Two things that Pillow does not do for an ordinary PNG file, and libpng does for the C++ runtime."""

import io
import struct
import zlib
from contextlib import suppress

import numpy as np
from PIL import Image, PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_NEEDED = b"IHDR", b"PLTE", b"IDAT", b"IEND"
_BIT_DEPTH = 24  # its place in the file
_SAY_HOW_IT_LOOKS = b"tRNS", b"eXIf"
_SAY_HOW_IT_IS_TURNED = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"


def without_extras(data: bytes) -> bytes:
    """Only the chunks that decide the pixels. Pillow refuses the whole file if another is large or damaged."""
    kept, start, view = [data[: len(SIGNATURE)]], len(SIGNATURE), memoryview(data)
    texts = set(_SAY_HOW_IT_IS_TURNED)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk, start = view[start : start + length + 12], start + length + 12
        is_sound = kind not in _NEEDED and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        key = next((key for key in texts if chunk[8 : 8 + len(key)] == key), None)
        texts.discard(key)
        if kind in _NEEDED or (is_sound and (kind in _SAY_HOW_IT_LOOKS or (key and _is_readable(data, chunk)))):
            kept.append(bytes(chunk))
        if kind == b"IEND" or not kind.isalpha():
            break
    return b"".join(kept)


def _is_readable(data: bytes, chunk: memoryview) -> bool:
    """Whether Pillow reads a header that has this chunk alone."""
    header = data[: len(SIGNATURE) + 25]
    with suppress(ValueError, SyntaxError, OSError):
        PngImagePlugin.PngImageFile(io.BytesIO(header + chunk + b"\0\0\0\0IDAT"))
        return True
    return False


def has_deep_colour_key(data: bytes, image: Image.Image) -> bool:
    return image.format == "PNG" and image.mode == "RGB" and data[_BIT_DEPTH] == 16 and "transparency" in image.info


def with_deep_colour_key(image: Image.Image, again: PngImagePlugin.PngImageFile) -> Image.Image:
    """A 16-bit image whose transparent colour is white. `again` is the same file, not yet loaded.

    Pillow keeps the upper 8 bits and compares them with the whole key. Reading the other byte order gives the lower.
    """
    again.tile = [type(tile)(*tile[:3], "RGB;16L") for tile in again.tile]
    key, pixels = np.array(image.info["transparency"]), np.array(image)
    pixels[((pixels == key >> 8) & (np.asarray(again) == key & 255)).all(axis=-1)] = 255
    return Image.fromarray(pixels)
