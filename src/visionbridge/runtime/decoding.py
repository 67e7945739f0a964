"""The one decoding policy: EXIF orientation applied, 16 bits scaled to 8, transparency on white, first frame."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from visionbridge.environment import install_line, missing
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.pixel_limit import MAX_PIXELS, allowing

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
            return bounded(Image.open(file, formats=_FORMATS))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"it has far too many pixels, and the limit is {MAX_PIXELS // 10**6} megapixels") from error


def _is_heic(data: bytes) -> bool:
    """AVIF shares two of its brands."""
    return data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and b"avi" not in data[16 : int.from_bytes(data[:4])]


def bounded(image: Image.Image) -> Image.Image:
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels")


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8."""
    value = image.getexif().get(ExifTags.Base.Orientation)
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


def apply_policy(image: Image.Image) -> Image.Image:
    with allowing(image.width * image.height):
        image.load()  # before the orientation is read, since Pillow turns a TIFF upright as it loads it
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    turn = _UPRIGHT.get(orientation_of(image))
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
    grey = np.rint(levels / np.float32(257)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
