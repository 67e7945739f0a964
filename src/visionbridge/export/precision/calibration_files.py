"""The files to calibrate on, and the order in which they and their pages are tried."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from visionbridge.bundle.folder import PathLike
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.media.documents import pages_of
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.page_choice import PageChoice, PageNumbers
from visionbridge.runtime.media.pages import SUFFIXES, Page


class CalibrationFiles(os.PathLike[str]):
    """For an export's `calibration`: a folder or a document, with a choice of pages.

    Args:
        path: A folder, a PDF or a TIFF.
        pages, dpi: As in `load_pages`, for each PDF or TIFF.

    Raises:
        VisionBridgeError: The choice is bad or there is no document for it, or the document cannot be read.
    """

    def __init__(self, path: PathLike, pages: PageNumbers | None = None, *, dpi: float | None = None) -> None:
        self.path, self.choice = Path(path), PageChoice.parse(pages, dpi)
        self._pages = pages_of(self.path, str(path), self.choice)
        if self.choice and self._pages is None:
            found = find_images([path], pdfs=True)
            self.choice.require_document(any(file.suffix.lower() in SUFFIXES for file in found))

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def paths(self, videos: bool) -> list[Path]:
        if not os.path.lexists(self.path):
            raise VisionBridgeError(f"The calibration folder {self} does not exist.")
        if self._pages is None and not self.path.is_dir():
            raise VisionBridgeError(f"Calibration takes a folder, a PDF or a TIFF, and {self} is none of those.")
        return find_images([self.path], videos, pdfs=True)

    def in_turns(self, paths: list[Path]) -> Iterator[Path | Page]:
        """Each file, or one page of it, and then another page of each, so that a long document crowds out no other."""
        random, waiting = np.random.default_rng(0), deque[list[Page]]()
        for path in paths:
            if (pages := self._pages or pages_of(path, str(path), self.choice)) is None:
                yield path
            else:
                waiting.append([pages[index] for index in random.permutation(len(pages))])
                yield waiting[-1].pop()
        while waiting:
            if pages := waiting.popleft():
                yield pages.pop()
                waiting.append(pages)
