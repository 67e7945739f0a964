"""The one decoding policy: EXIF orientation applied, 16 bits scaled to 8, transparency on white, first frame."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from visionbridge.environment import install_line, missing
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.media import jpeg, png
from visionbridge.runtime.media.pixel_limit import MAX_PIXELS, allowing

# Not all that Pillow knows: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: io.BytesIO) -> Image.Image:
    """Read the header, and leave the pixels for `apply_policy` to load."""
    if _is_heic(file.getvalue()):
        if missing("heic"):
            raise ValueError(f"it is HEIC, which needs pillow-heif. Run: {install_line('heic')}")
        from pillow_heif import HeifImageFile

        return bounded(HeifImageFile(file))
    try:
        with allowing(MAX_PIXELS):
            return bounded(_open(file))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"it has far too many pixels, and the limit is {MAX_PIXELS // 10**6} megapixels") from error


def _open(file: io.BytesIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except (ValueError, UnidentifiedImageError):
        if not file.getvalue().startswith(png.SIGNATURE):
            raise
    return Image.open(io.BytesIO(png.without_extras(file.getvalue())), formats=["PNG"])


def _is_heic(data: bytes) -> bool:
    """AVIF shares two of its brands."""
    return data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and b"avi" not in data[16 : int.from_bytes(data[:4])]


def bounded(image: Image.Image) -> Image.Image:
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels")


def bytes_per_pixel(header: Image.Image) -> int:
    """About the most memory that decoding takes. Transparency, 16 bits and the newer formats need more copies."""
    is_plain = header.format in ("JPEG", "MPO", "PNG", "BMP", "GIF") and header.mode in ("RGB", "L", "P", "1")
    return 8 if is_plain and not header.has_transparency_data else 16


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # broken EXIF, which viewers pass over too
        return 1
    return int(value) if value in _UPRIGHT else 1


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        cause = f"it is not a {', '.join(_FORMATS)} or HEIC image, or its header is damaged"
        raise VisionBridgeError(f"Cannot read {name}: {cause}.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise VisionBridgeError(f"Cannot read {name}: {getattr(error, 'strerror', None) or summary(error)}.") from error


def decode_file(data: bytes, header: Image.Image) -> Image.Image:
    """`header` is the file as `open_image` gives it."""
    if header.format in ("JPEG", "MPO"):
        return _decode_jpeg(data, header)
    try:
        return _decode(data, header)
    except (ValueError, SyntaxError):
        if header.format != "PNG":
            raise
    data = png.without_extras(data)  # some follow the pixels, and so were not seen as it was opened
    return _decode(data, open_image(io.BytesIO(data)))


def _decode_jpeg(data: bytes, header: Image.Image) -> Image.Image:
    is_cmyk = header.mode == "CMYK"  # of which Pillow has its own conversion, so it is only checked here
    if (pixels := jpeg.decode_jpeg(data, "CMYK" if is_cmyk else "RGBX")) is not None and not is_cmyk:
        image = Image.new("RGB", (pixels.shape[1], pixels.shape[0]), None)
        image.frombytes(pixels.data.cast("B"), "raw", "RGBX")  # as Pillow stores it, so this is a plain copy
        return _in_rgb(image, orientation_of(header))
    if pixels is not None:
        data += jpeg.END_MARKER
    elif not header.info.get("progressive"):
        data = jpeg.unended(data)
    return apply_policy(open_image(io.BytesIO(data)))


def _decode(data: bytes, image: Image.Image) -> Image.Image:
    if not png.has_deep_colour_key(data, image):
        return apply_policy(image)
    again: Any = open_image(io.BytesIO(data))
    return _in_rgb(png.with_deep_colour_key(image, again), orientation_of(image))


def apply_policy(image: Image.Image) -> Image.Image:
    """It may return the same image."""
    with allowing(image.width * image.height):
        image.load()  # before the orientation is read, since Pillow turns a TIFF upright as it loads it
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    return _in_rgb(image, orientation_of(image))


def _in_rgb(image: Image.Image, orientation: int) -> Image.Image:
    turn = _UPRIGHT.get(orientation)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or it would be turned again when it is passed back in
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
        raise ValueError("its 32-bit or floating-point pixels have no known range; save it with 8 or 16 bits")
    # Mode I says nothing of its range, unless it is a 16-bit PGM's. Values that fit 8 bits are taken as they are.
    is_8_bits = image.mode == "I" and image.format != "PPM" and levels.max() <= 0xFF
    grey = (levels if is_8_bits else np.rint(levels / np.float32(257))).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
