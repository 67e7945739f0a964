"""Images and comparisons that many tests use."""

import io
import time

import numpy as np
from PIL import Image

from visionbridge.runtime.media.synthetic import scene


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def with_orientation(image, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, format, exif=exif, **options)


def pictures(*sizes):
    return [scene(width, height, 100 + seed) for seed, (width, height) in enumerate(sizes)]


def relative_error(ours, reference):
    assert ours.shape == reference.shape
    return np.linalg.norm(ours - reference) / np.linalg.norm(reference)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def moving(count, size=(96, 64)):
    """Smooth RGB frames, each of which differs clearly from all the others."""
    y, x = np.mgrid[: size[1], : size[0]]
    phases = [np.stack([(x + 3 * n) / 11, (y - 2 * n) / 7, (x + y + n) / 17], -1) for n in range(count)]
    return [(128 + 100 * np.sin(phase)).astype(np.uint8) for phase in phases]
