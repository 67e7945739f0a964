"""Documents as their pages: for a caller, and among the files that a command is given."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from PIL import Image

from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.page_choice import PageChoice, PageNumbers, PageRangeError
from visionbridge.runtime.media.pages import Page, find_document, list_pages

DocumentInput = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


def load_pages(
    document: DocumentInput, pages: PageNumbers | None = None, *, dpi: float | None = None
) -> Iterator[Image.Image]:
    """Give the pages of a PDF or a TIFF one at a time, in memory that does not grow with their number.

    Any number of threads may call this. A PDF needs the `pdf` extra.

    Args:
        document: A file's path, bytes or `data:` URL, or an open file. All but a path are held in memory whole. Any
            other image's file is one page.
        pages: Counted from 1: a number, several numbers, or text such as `"1-3,7,10-"`. By default, all.
        dpi: Pixels for each inch. By default, 144 for a PDF, and for a TIFF the resolution that it was scanned at.

    Returns:
        Upright 8-bit RGB images, which the caller owns. `info["page"]` is each one's number, and `info["dpi"]` its
        resolution if that is known.

    Raises:
        VisionBridgeError: The file is locked or damaged, or a page is too large or does not exist. The call itself
            raises, but for a fault within a page's content, which is found when that page is reached.
    """
    choice = PageChoice.parse(pages, dpi)
    if isinstance(document, str | os.PathLike) and os.path.isfile(document):  # noqa: PTH113
        found = pages_of(Path(document), os.fspath(document), choice)
        source = None if found else ImageSource.read(document)
    else:
        source = ImageSource.read(document, "the document")
        found = pages_of(source.content, source.name, choice) if isinstance(source.content, bytes) else None
    if found:
        return (page.draw() for page in found)
    assert source is not None
    image = source.decode().copy()
    choice.numbers(1, source.name)
    image.info = {"page": 1}
    return iter([image])


def pages_of(file: Path | bytes, name: str, choice: PageChoice) -> list[Page] | None:
    """None if it is not a document. A pipe is not read, and gives None."""
    if isinstance(file, Path) and not os.path.isfile(file):  # noqa: PTH113
        return None
    if document := find_document(file, name):
        return list_pages(document, choice)
    if name.lower().endswith(".pdf"):
        try:
            ImageSource.read(file, name).header()  # An image is read whatever its name is.
        except VisionBridgeError as error:
            raise VisionBridgeError(f"Cannot read {name}: it is not a PDF, or its start is damaged.") from error
    return None


def name_of_page(name: str, page: Page) -> str:
    """A TIFF's first page has the file's name alone, whether or not there are more."""
    return f"{name}#page={page.number}" if page.document.is_pdf or page.number > 1 else name


def name_of_file(name: str) -> str:
    """The reverse of `name_of_page`."""
    return re.sub(r"#page=\d+$", "", name)


def with_pages(
    paths: Mapping[str, Path], choice: PageChoice, skipped: dict[str, str] | None = None
) -> dict[str, Path | Page]:
    """The files by name, with each document's pages in its place.

    If `skipped` is given, it gets the cause for each file that cannot be read, and nothing is raised for those.
    """
    found: dict[str, Path | Page] = {}
    for name, path in paths.items():
        try:
            pages = pages_of(path, str(path), choice)
        except VisionBridgeError as error:
            if skipped is None or isinstance(error, PageRangeError):
                raise
            skipped[name] = str(error)
            continue
        if pages is None:
            found[name] = path
        for page in pages or ():
            if (own := name_of_page(name, page)) != name and own in paths:
                raise VisionBridgeError(f"The file {own} has the same name as {page}. Rename it.")
            found[own] = page
    choice.require_document(bool(skipped) or any(isinstance(one, Page) for one in found.values()))
    return found
