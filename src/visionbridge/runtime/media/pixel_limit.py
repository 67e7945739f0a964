"""Our limit on an image's pixels, in place of Pillow's.

Pillow's is lower than a phone's camera, and can be set only for the whole process. It is also the host program's guard
against decompression bombs. So it is raised only while a header or a large image is being read, and then put back.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 250_000_000
_AVIF_FACTOR = 2  # Pillow holds an AVIF file to half of its limit
_RAISED = _AVIF_FACTOR * MAX_PIXELS

_lock = threading.Lock()
_readers = 0
_hosts_limit: int | None = None


@contextmanager
def allowing(pixels: int) -> Iterator[None]:
    """Within the block, Pillow neither refuses nor warns of an image of this many pixels."""
    global _readers, _hosts_limit
    with _lock:
        if not _readers or Image.MAX_IMAGE_PIXELS != _RAISED:
            _hosts_limit = Image.MAX_IMAGE_PIXELS
        needed = _hosts_limit is not None and _hosts_limit < min(_AVIF_FACTOR * pixels, _RAISED)
        if needed:
            _readers += 1
            Image.MAX_IMAGE_PIXELS = _RAISED
    try:
        yield
    finally:
        if needed:
            with _lock:
                _readers -= 1
                if not _readers and Image.MAX_IMAGE_PIXELS == _RAISED:
                    Image.MAX_IMAGE_PIXELS = _hosts_limit
