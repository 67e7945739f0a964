"""Finds the images in folders."""

import os
from collections.abc import Iterable
from pathlib import Path

from visionbridge.errors import VisionBridgeError

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pbm"),
    *(".webp", ".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif", ".hif"),
    ".jxl",  # not readable, but a folder of photos should say so rather than skip them
}


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files as they are named, and the images under folders, in order. Hidden files and folders are passed over."""
    found: list[Path] = []
    for path in map(Path, paths):
        if not path.is_dir():
            found.append(path)
            continue
        inside = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _SUFFIXES
            and not file.is_dir()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        if not inside:
            raise VisionBridgeError(f"The folder {path} holds no images.")
        found += inside
    return list(dict.fromkeys(found))
