"""The pages of a PDF or a TIFF, listed and measured at once, and each drawn only when it is needed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime.media import pdf, tiff
from visionbridge.runtime.media.decoding import apply_policy, bounded, naming
from visionbridge.runtime.media.page_choice import PageChoice
from visionbridge.runtime.media.pixel_limit import MAX_PIXELS, allowing

DEFAULT_DPI = 144
SUFFIXES = ".pdf", ".tif", ".tiff"
_MOST_STRETCH = 5  # A fax's resolutions differ by up to 408 to 98. Beyond that, the tags are taken to be wrong.
_UNITS_PER_INCH = {2: 1, 3: 2.54}


@dataclass(frozen=True, eq=False)
class Document:
    """Nothing is held open, so it needs no closing and can be sent to another process."""

    name: str
    source: Path | bytes = field(repr=False)
    is_pdf: bool
    stamp: tuple[int, int] | None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb") as file:
            yield file


class _Layout(NamedTuple):
    size: tuple[int, int]
    dpi: float | None


@dataclass(frozen=True, eq=False)
class Page:
    document: Document
    number: int
    """Counted from 1."""
    frame: int
    """Its index in the file, where a TIFF's thumbnails count too."""
    size: tuple[int, int]
    """The upright width and height that `draw` gives."""
    dpi: float | None

    def __str__(self) -> str:
        return _page_name(self.document, self.number)

    def draw(self) -> Image.Image:
        """A new RGB image, with the page's number and resolution in its `info`."""
        with _reading(str(self)):
            if _stamp(self.document.source) != self.document.stamp:
                raise ValueError("the file has changed since its pages were counted")
            image = self._draw_pdf() if self.document.is_pdf else self._draw_tiff()
        image.info = {"page": self.number, **({"dpi": (self.dpi, self.dpi)} if self.dpi else {})}
        return image

    def _draw_pdf(self) -> Image.Image:
        with pdf.open_pdf(self.document.source) as opened:
            return opened.draw(self.frame, self.size)

    def _draw_tiff(self) -> Image.Image:
        with self.document.open() as file:
            # At the same size this is a copy, which has none of the file's tags.
            return apply_policy(at_frame(file, self.frame)).resize(self.size, Image.Resampling.BICUBIC)


def find_document(source: Path | bytes, name: str) -> Document | None:
    """None if its first bytes are neither a PDF's nor a TIFF's."""
    with _reading(name):
        if isinstance(source, bytes):
            head = source[: pdf.HEAD_BYTES]
        else:
            with (source := source.absolute()).open("rb", buffering=0) as file:
                head = file.read(pdf.HEAD_BYTES)
        is_pdf = pdf.is_pdf(head)
        return Document(name, source, is_pdf, _stamp(source)) if is_pdf or tiff.is_tiff(head) else None


def list_pages(document: Document, choice: PageChoice) -> list[Page]:
    """Raises for all that can be known without drawing a page."""
    return _pdf_pages(document, choice) if document.is_pdf else _tiff_pages(document, choice)


def _pdf_pages(document: Document, choice: PageChoice) -> list[Page]:
    pages, dpi = [], choice.dpi or DEFAULT_DPI
    with _reading(document.name):
        with document.open() as file:
            pdf.check_end(file)
        with pdf.open_pdf(document.source) as opened:
            if not (count := len(opened)):
                raise ValueError("it has no pages")
            if count > tiff.MAX_PAGES:
                raise ValueError(f"it has over {tiff.MAX_PAGES:,} pages, which is the limit. Split it")
            for number in choice.numbers(count, document.name):
                with _reading(_page_name(document, number)):
                    pages.append(Page(document, number, number - 1, _pixels(*opened.inches(number - 1), dpi), dpi))
            attached = [name for name in opened.attachments() if name.lower().endswith(SUFFIXES)]
    if attached:
        log.warning("%s has attached documents, which are not read: %s.", document.name, ", ".join(map(repr, attached)))
    return pages


def _tiff_pages(document: Document, choice: PageChoice) -> list[Page]:
    pages = []
    with _reading(document.name), document.open() as file:
        frames, header = tiff.page_frames(file), None
        for number in choice.numbers(len(frames), document.name):
            with _reading(_page_name(document, number)):
                header = at_frame(header or file, frames[number - 1])
                pages.append(Page(document, number, frames[number - 1], *_tiff_layout(header, choice.dpi)))
    return pages


def at_frame(file: IO[bytes] | Image.Image, frame: int) -> Image.Image:
    """The header of one of a TIFF's images."""
    try:
        with allowing(MAX_PIXELS):
            header = file if isinstance(file, Image.Image) else Image.open(file, formats=["TIFF"])
            header.seek(frame)
    except UnidentifiedImageError as error:
        raise ValueError("it is a TIFF whose header is damaged, or whose kind of pixels is not supported") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"it has far too many pixels, and the limit is {MAX_PIXELS // 10**6} megapixels") from error
    return bounded(header)


def _tiff_layout(header: Any, wanted: float | None) -> _Layout:
    """With square pixels, which a fax does not have. Pillow gives the upright size, but the stored resolutions."""
    tags, (width, height) = header.tag_v2, header.size
    try:
        across, down = float(tags[ExifTags.Base.XResolution]), float(tags[ExifTags.Base.YResolution])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return _Layout(header.size, None)
    if not (across > 0 and down > 0 and 1 / _MOST_STRETCH <= across / down <= _MOST_STRETCH):
        return _Layout(header.size, None)
    if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
        across, down = down, across
    unit, finest = _UNITS_PER_INCH.get(tags.get(ExifTags.Base.ResolutionUnit, 2)), max(across, down)
    if unit is None or finest == 1:  # The tags give only the pixels' shape. Some programs write 1 for "not known".
        return _Layout(_pixels(width / across, height / down, finest), None)
    dpi = wanted or finest * unit
    return _Layout(_pixels(width / across / unit, height / down / unit, dpi), dpi)


def _pixels(width: float, height: float, dpi: float) -> tuple[int, int]:
    """From inches."""
    across, down = max(round(width * dpi), 1), max(round(height * dpi), 1)
    if across * down > MAX_PIXELS:
        fitting = int(0.999 * (MAX_PIXELS / (width * height)) ** 0.5)
        raise ValueError(
            f"at {dpi:g} dpi it has {across} x {down} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels"
            + f". Lower the dpi to {fitting} or less" * (fitting > 0)
        )
    return across, down


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """As `naming`, but an error that already names a page or a file is left as it is."""
    try:
        yield
    except VisionBridgeError:
        raise
    except Exception:
        with naming(name):
            raise


def _page_name(document: Document, number: int) -> str:
    return f"page {number} of {document.name}"


def _stamp(source: Path | bytes) -> tuple[int, int] | None:
    return None if isinstance(source, bytes) else ((found := source.stat()).st_size, found.st_mtime_ns)
