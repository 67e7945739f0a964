"""The one decoding policy: EXIF orientation applied, 16 bits scaled to 8, transparency on white, first frame."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from visionbridge.environment import install_line, missing
from visionbridge.errors import VisionBridgeError, summary

ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

# Not all that Pillow knows: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
MAX_PIXELS = 250_000_000
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An input that has been read but, if it is a file, not yet decoded."""

    name: str
    content: bytes | Image.Image | np.ndarray
    """A file's bytes, an RGB image that the policy has been applied to, or `[height, width, 3]` uint8."""
    _opened: list[Image.Image] = field(default_factory=list, repr=False)

    @classmethod
    def read(cls, image: ImageInput, name: str = "the image") -> "ImageSource":
        if isinstance(image, str | os.PathLike):
            name = os.fspath(image)
            with _naming(name):
                return cls(name, Path(image).read_bytes())
        if isinstance(image, bytes | bytearray | memoryview):
            return cls(name, bytes(image))
        if isinstance(image, Image.Image):
            name = str(getattr(image, "filename", "") or name)
            with _naming(name):
                return cls(name, _apply_policy(_bounded(image)))
        if not isinstance(image, np.ndarray):
            raise VisionBridgeError(
                f"Cannot read {name}: it is a {type(image).__name__}, not a path, bytes, a PIL image or a numpy array."
            )
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise VisionBridgeError(
                f"Cannot read {name}: an array must be uint8 RGB of shape [height, width, 3], and this is "
                f"{image.dtype} of shape {list(image.shape)}. {_array_fault(image)}"
            )
        with _naming(name):
            _check_size(image.shape[1], image.shape[0])
        return cls(name, np.ascontiguousarray(image))

    def stored_size(self) -> tuple[int, int]:
        """Width and height before any turning, from the header alone."""
        if isinstance(self.content, np.ndarray):
            return self.content.shape[1], self.content.shape[0]
        if isinstance(self.content, Image.Image):
            return self.content.size
        with _naming(self.name):
            self._opened[:] = [_open(self.content)]
        return self._opened[0].size

    def key(self) -> bytes:
        """A digest of the content, strong enough that nobody can craft an image that gets another's cached rows."""
        if isinstance(self.content, bytes):
            digest = hashlib.sha256(b"file")
            digest.update(self.content)
        else:
            pixels = np.asarray(self.content)
            digest = hashlib.sha256(str(pixels.shape).encode())
            digest.update(pixels.data)
        return digest.digest()

    def decode(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        if isinstance(self.content, np.ndarray):
            return Image.fromarray(self.content)
        with _naming(self.name):
            return _apply_policy(self._opened.pop() if self._opened else _open(self.content))


def load_image(image: ImageInput) -> Image.Image:
    """An upright 8-bit RGB image. A PIL image that is passed in is not changed."""
    return ImageSource.read(image).decode()


def listed(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    """One image as a list of one. Paths, bytes and arrays can be iterated, and would be taken apart otherwise."""
    if isinstance(images, np.ndarray):
        return images if images.ndim == 4 else [images]
    if isinstance(images, str | bytes | bytearray | memoryview) or not isinstance(images, Iterable):
        return [images]
    return images


def plain_jpeg(source: ImageSource) -> tuple[tuple[int, int], int] | None:
    """The stored size and the orientation of a whole, baseline, colour JPEG, which any decoder reads alike."""
    data = source.content
    if not isinstance(data, bytes) or not data.startswith(b"\xff\xd8"):
        return None
    with _naming(source.name):
        image: Any = _open(data)
        # Other decoders fill a truncated file in without a word.
        whole = data.rfind(b"\xff\xd9") >= image.fp.tell()
        ycbcr = image.mode == "RGB" and image.info.get("adobe_transform", 1) == 1
        return (image.size, _orientation(image)) if whole and ycbcr and not image.info.get("progressive") else None


def _open(data: bytes) -> Image.Image:
    """Not `Image.open`, whose limit on pixels is lower than a phone's camera, and belongs to the whole process."""
    for register in Image.preinit, Image.init:
        register()
        for factory, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
            if accepts is not None and accepts(data[:16]) is True and not _is_heic(data):
                image = factory(io.BytesIO(data), "")
                if image.format == "JPEG":
                    image.decodermaxblock = len(data)  # in one call, since each takes the interpreter's lock again
                return _bounded(image)
    if not _is_heic(data):
        raise UnidentifiedImageError
    if missing("heic"):
        raise ValueError(f"it is HEIC, which needs pillow-heif. Run: {install_line('heic')}")
    from pillow_heif import HeifImageFile

    return _bounded(HeifImageFile(io.BytesIO(data)))


def _is_heic(data: bytes) -> bool:
    """AVIF shares two of its brands."""
    return data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and b"avi" not in data[16 : int.from_bytes(data[:4])]


def _bounded(image: Image.Image) -> Image.Image:
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels")


def _array_fault(array: np.ndarray) -> str:
    if array.dtype != np.uint8:
        return "Its range is not known: scale it to 0 to 255, and convert it."
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 4):
        return "Its channels seem to come first: transpose it."
    return "For grey or transparent pixels, pass a PIL image." if array.size else "It has no pixels."


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8."""
    value = image.getexif().get(ExifTags.Base.Orientation)
    return int(value) if value in _UPRIGHT else 1


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise VisionBridgeError(f"Cannot read {name}: it is not a {', '.join(_FORMATS)} or HEIC image.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise VisionBridgeError(f"Cannot read {name}: {getattr(error, 'strerror', None) or summary(error)}.") from error


def _apply_policy(image: Image.Image) -> Image.Image:
    image.load()  # before the orientation is read, since Pillow turns a TIFF upright as it loads it
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    turn = _UPRIGHT.get(_orientation(image))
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
