"""The images that callers give: paths, data: URLs, files and their bytes, PIL images, arrays and tensors."""

import hashlib
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime.arrays import is_torch, to_numpy
from visionbridge.runtime.media import pdf, tiff
from visionbridge.runtime.media.decoding import (
    apply_policy,
    bounded,
    bytes_per_pixel,
    check_size,
    decode_file,
    naming,
    open_image,
    orientation_of,
)
from visionbridge.runtime.media.files import decode_data_url, read_open_file
from visionbridge.runtime.media.pages import Page, at_frame


class Tensor(Protocol):
    """A torch tensor, which is not imported for its type."""

    def permute(self, *axes: Any) -> Any: ...


ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray | Tensor


_LONGEST_NAME = 256
_AS_PAGES = "Give each page as an image of its own, as `visionbridge.runtime.load_pages` makes them"


class Header(NamedTuple):
    size: tuple[int, int]
    """Width and height, before any turning."""
    memory: int
    """About the most bytes that decoding the image takes."""


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An input that has been read but, if it is a file, not yet decoded. Nothing that the caller does can change it."""

    name: str
    content: bytes | Image.Image | np.ndarray
    """A file's bytes, an RGB image that the policy has been applied to, or `[height, width, 3]` uint8."""
    _opened: list[Image.Image] = field(default_factory=list, repr=False)
    _headers: list[Header] = field(default_factory=list, repr=False)

    @classmethod
    def read(cls, image: ImageInput | Page, name: str = "the image") -> "ImageSource":
        if isinstance(image, Page):
            return cls(str(image), image.draw())
        if isinstance(image, str | os.PathLike):
            if str(image)[:5].lower() == "data:":
                return cls(name, decode_data_url(str(image), name))
            # What is too long for a path may be an image in base64, which no message should repeat.
            name = os.fspath(image) if len(str(image)) <= _LONGEST_NAME or os.path.isfile(image) else name  # noqa: PTH113
            with naming(name):
                return cls(name, Path(image).read_bytes())
        if isinstance(image, bytes | bytearray | memoryview):
            return cls(name, bytes(image))
        if isinstance(image, Image.Image):
            name = str(getattr(image, "filename", "") or name)
            with naming(name):
                rgb = apply_policy(bounded(image))
                return cls(name, rgb.copy() if rgb is image else rgb)
        if hasattr(image, "read"):
            name = own if isinstance(own := getattr(image, "name", None), str) else name
            return cls(name, read_open_file(image, name))
        if is_torch(image):
            image = _tensor_pixels(image, name)
        if not isinstance(image, np.ndarray):
            raise VisionBridgeError(
                f"Cannot read {name}: it is a {type(image).__name__}, not a path, bytes, a file, an image or an array."
            )
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise VisionBridgeError(
                f"Cannot read {name}: an array must be uint8 RGB of shape [height, width, 3], and this is "
                f"{image.dtype} of shape {list(image.shape)}. {_array_fault(image)}"
            )
        with naming(name):
            check_size(image.shape[1], image.shape[0])
        return cls(name, np.array(image, order="C"))

    def header(self) -> Header:
        """The image's size and cost, without decoding it."""
        if not self._headers:
            self._headers.append(self._read_header())
        return self._headers[0]

    def _read_header(self) -> Header:
        if not isinstance(self.content, bytes):
            height, width = self.content.shape[:2] if isinstance(self.content, np.ndarray) else self.content.size[::-1]
            return Header((width, height), 4 * width * height)
        with naming(self.name):
            image = _open_one_image(self.content)
        if image.format == "JPEG":  # the others' headers may hold far more memory than their files
            self._opened[:] = [image]
        return Header(image.size, image.width * image.height * bytes_per_pixel(image))

    def key(self) -> bytes:
        """A digest of the content, so strong that nobody can craft an image to get another's cached embeddings."""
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
        with naming(self.name):
            return decode_file(self.content, self._opened.pop() if self._opened else _open_one_image(self.content))


def _open_one_image(data: bytes) -> Image.Image:
    """A document is refused, since all but one of its pages would be lost."""
    if pdf.is_pdf(data):
        raise ValueError(f"it is a PDF, where one image is expected. {_AS_PAGES}")
    if not tiff.is_tiff(data):
        return open_image(io.BytesIO(data))
    if len(frames := tiff.page_frames(io.BytesIO(data))) > 1:
        raise ValueError(f"it is a TIFF of {len(frames)} pages, where one image is expected. {_AS_PAGES}")
    return at_frame(io.BytesIO(data), frames[0])


def load_image(image: ImageInput) -> Image.Image:
    """Decode an image exactly as `Encoder.encode` does.

    Args:
        image: Anything that `encode` takes as one image. It is not changed. Of a TIFF with several pages, which
            `encode` refuses, the first is taken and a warning is logged.

    Returns:
        An upright 8-bit RGB image, with any transparency put on white.

    Raises:
        VisionBridgeError: It is not an image, is damaged, or is too large.
    """
    source = ImageSource.read(image)
    if not (isinstance(data := source.content, bytes) and tiff.is_tiff(data)):
        return source.decode()
    try:
        first, *others = tiff.page_frames(io.BytesIO(data))
        cause = f"it has {len(others) + 1} pages, which `load_pages` gives" if others else None
    except ValueError as error:
        first, cause = 0, str(error)
    with naming(source.name):
        page = apply_policy(at_frame(io.BytesIO(data), first))
    if cause:
        log.warning("Only the first page of %s is taken: %s.", source.name, cause)
    return page


def listed(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    """One image as a list of one. Paths, bytes, files and arrays can be iterated, and must not be taken apart."""
    given: Any = images
    if isinstance(given, np.ndarray) or is_torch(given):
        return given if given.ndim == 4 else [given]
    is_one = isinstance(given, str | bytes | bytearray | memoryview) or hasattr(given, "read")
    return [given] if is_one or not isinstance(given, Iterable) else given


def plain_jpeg(source: ImageSource) -> tuple[tuple[int, int], int] | None:
    """The stored size and the orientation of a whole, baseline, colour JPEG, which any decoder reads alike."""
    data = source.content
    if not isinstance(data, bytes) or not data.startswith(b"\xff\xd8"):
        return None
    with naming(source.name):
        image = open_image(file := io.BytesIO(data))
        # Other decoders fill a truncated file in without a word.
        whole = data.rfind(b"\xff\xd9") >= file.tell()
        ycbcr = image.mode == "RGB" and image.info.get("adobe_transform", 1) == 1
        return (image.size, orientation_of(image)) if whole and ycbcr and not image.info.get("progressive") else None


def _tensor_pixels(tensor: Any, name: str) -> np.ndarray:
    """`[3, height, width]`, as torchvision decodes an image, or `[height, width, 3]`."""
    shape = list(tensor.shape)
    if str(tensor.dtype) != "torch.uint8" or len(shape) != 3 or 3 not in (shape[0], shape[2]):
        raise VisionBridgeError(
            f"Cannot read {name}: a tensor must be uint8 RGB of shape [3, height, width] or [height, width, 3], and "
            f"this is {tensor.dtype} of shape {shape}."
        )
    if shape[0] == shape[2]:
        raise VisionBridgeError(f"Cannot read {name}: either end of its shape, {shape}, may be RGB. Pass a PIL image.")
    return to_numpy(tensor.permute(1, 2, 0) if shape[0] == 3 else tensor)


def _array_fault(array: np.ndarray) -> str:
    if array.dtype != np.uint8:
        return "Its range is not known: scale it to 0 to 255, and convert it."
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 4):
        return "Its channels seem to come first: transpose it."
    return "For grey or transparent pixels, pass a PIL image." if array.size else "It has no pixels."
