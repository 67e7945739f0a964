"""Image files as other programs write them, and as they arrive damaged. Both runtimes must agree on each."""

import io
import struct
import zlib

import numpy as np
from PIL import Image
from support import encoded, pictures, with_orientation

(PHOTO,) = pictures((96, 64))


def chunk(kind, data, is_sound=True):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data) ^ (not is_sound))


def with_chunk(png, extra, is_last=False):
    at = len(png) - 12 if is_last else 33
    return png[:at] + extra + png[at:]


def deep_png(pixels, key):
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    parts = (b"IHDR", header), (b"tRNS", struct.pack(">3H", *key)), (b"IDAT", data), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def seen(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def half(file):
    return file[: len(file) * 2 // 3]


def with_stray_bytes(jpeg):
    return jpeg.replace(b"\xff\xdb", b"stray\xff\xdb", 1)


PNG, TURNED = encoded(PHOTO), with_orientation(PHOTO.rotate(90, expand=True), 6, "PNG")
LARGE = zlib.compress(bytes(3 * 2**20))
JPEGS = {
    "baseline": encoded(PHOTO, "JPEG"),
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "grey": encoded(PHOTO.convert("L"), "JPEG"),
    "CMYK": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "restarting": encoded(PHOTO, "JPEG", restart_marker_blocks=2),
    "stray": with_stray_bytes(encoded(PHOTO, "JPEG")),
}
# The key, a colour that differs from it only in the lower bits, and one whose upper bits equal the key's lower.
DEEP = np.array([[0x1234, 0x5678, 0x9ABC], [0x1235, 0x5678, 0x9ABC], [0x3400, 0x7800, 0xBC00]]).repeat(32, 0)[None]
DEEP_SEEN = np.array([[255] * 3, [0x12, 0x56, 0x9A], [0x34, 0x78, 0xBC]], np.uint8).repeat(32, 0)[None].repeat(64, 0)

ORDINARY = {
    "broken EXIF": (with_chunk(PNG, chunk(b"eXIf", b"not a TIFF header")), PHOTO),
    "EXIF that is cut short": (with_chunk(PNG, chunk(b"eXIf", b"MM\0*\0\0")), PHOTO),
    "broken EXIF as text": (with_chunk(PNG, chunk(b"tEXt", b"Raw profile type exif\0\nexif\n2\nzz")), PHOTO),
    "broken EXIF in a JPEG": (file := encoded(PHOTO, "JPEG", exif=b"Exif\0\0junk"), seen(file)),
    "a large colour profile": (with_chunk(TURNED, chunk(b"iCCP", b"p\0\0" + LARGE)), PHOTO),
    "a large comment": (with_chunk(TURNED, chunk(b"zTXt", b"Comment\0\0" + LARGE)), PHOTO),
    "a large comment at the end": (with_chunk(TURNED, chunk(b"zTXt", b"Comment\0\0" + LARGE), True), PHOTO),
    "large XMP": (with_chunk(PNG, chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE)), PHOTO),
    "a comment with a wrong checksum": (with_chunk(TURNED, chunk(b"tEXt", b"a\0b", False)), PHOTO),
    "a PNG with no end": (PNG[:-12], PHOTO),
    "16 bits with a transparent colour": (deep_png(DEEP.repeat(64, 0), DEEP[0, 0]), DEEP_SEEN),
    **{f"a {name} JPEG with no end marker": (file[:-2], seen(file)) for name, file in JPEGS.items()},
}
"""Each file, and the pixels that a person sees in it."""
TRUNCATED = {
    **{f"half a {name} JPEG": half(file) for name, file in JPEGS.items()},
    **{f"half a {name} JPEG with an end marker": half(file) + b"\xff\xd9" for name, file in JPEGS.items()},
    "a JPEG cut at a restart marker": JPEGS["restarting"].partition(b"\xff\xd3")[0] + b"\xff\xd9",
    "half a PNG": half(PNG),
    "half a PNG with a large profile": half(with_chunk(PNG, chunk(b"iCCP", b"p\0\0" + LARGE))),
}
