"""Finds the images in folders."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from visionbridge.environment import install_line, missing
from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.progress import log
from visionbridge.runtime.media.video.containers import SUFFIXES

_LONGEST_NAME = 256
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm"),
    *(".webp", ".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif", ".hif"),
    ".jxl",  # not readable, but a folder of photos should say so rather than skip them
}


def find_images(paths: Iterable[str | os.PathLike[str]], videos: bool = False, pdfs: bool = False) -> list[Path]:
    """Files as they are named, and the images and any `videos` and `pdfs` under folders, in order.

    Hidden files and folders are passed over.
    """
    found: list[Path] = []
    suffixes = {*_SUFFIXES, *(SUFFIXES if videos else ()), *([".pdf"] if pdfs else ())}
    for path in map(Path, paths):
        if not os.path.lexists(path):  # a slip of the hand, which must not be skipped as a bad file
            name = path if len(str(path)) < _LONGEST_NAME else shortened(str(path))
            raise VisionBridgeError(f"Cannot read {name}: No such file or directory.")
        if not path.is_dir():
            found.append(path)
            continue
        try:
            inside = list(_images_under(path, frozenset(), suffixes))
        except OSError as error:
            raise VisionBridgeError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error
        if not inside:
            raise VisionBridgeError(f"The folder {path} holds no images.")
        found += _without_pdfs(path, inside) if pdfs and missing("pdf") else inside
    return list(dict.fromkeys(found))


def _without_pdfs(folder: Path, inside: list[Path]) -> list[Path]:
    """A PDF among photos does not make the extra necessary. If there is nothing else, reading the first will raise."""
    others = [path for path in inside if path.suffix.lower() != ".pdf"]
    if others and (count := len(inside) - len(others)):
        files = f"{count} PDF{'s' * (count > 1)}"
        log.warning("Passed over %s in %s. To read PDFs, run: %s", files, folder, install_line("pdf"))
    return others or inside


def _images_under(folder: Path, above: frozenset[Path], suffixes: set[str]) -> Iterator[Path]:
    """Not `rglob`, which passes silently over links to folders, and over folders that it cannot read."""
    if (real := folder.resolve()) not in above:
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            if path.is_dir():
                yield from _images_under(path, above | {real}, suffixes)
            elif path.suffix.lower() in suffixes:
                yield path
