"""Lets FFmpeg read one file, and nothing else."""

import io
import os
import stat
import threading
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from visionbridge.runtime.media.video import limits
from visionbridge.runtime.media.video.containers import Container

if TYPE_CHECKING:
    from av.container import InputContainer

DECODERS = "h264", "hevc", "vp9", "libdav1d", "vp8", "mpeg4", "mjpeg", "prores"
CODEC_NAMES = "H.264, HEVC, VP9, AV1, VP8, MPEG-4, Motion JPEG or ProRes"


class Source:
    """An open file, or a file's bytes, that several threads read at places of their own."""

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        self._file = io.BytesIO(source) if isinstance(source, bytes) else _open(Path(source))
        self._lock = threading.Lock()
        self.size = self._file.seek(0, os.SEEK_END)

    def read(self, at: int, count: int) -> bytes:
        if at >= self.size:
            return b""
        with self._lock:
            self._file.seek(at)
            return self._file.read(count)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _open(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file")
    return path.open("rb")


class _Cursor:
    """One demuxer's place in a source."""

    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def read(self, count: int) -> bytes:
        data = self._source.read(self._at, count)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._source.size)[whence])
        return self._at

    def tell(self) -> int:
        return self._at


def open_demuxer(source: Source, container: Container) -> "InputContainer":
    """FFmpeg is given no name, may not guess the format, and has no protocol with which to open anything."""
    import av

    options = {
        "protocol_whitelist": "none",
        "codec_whitelist": ",".join(DECODERS),
        "skip_frame": "all",  # so that opening reads the first frames' headers, and does not decode them
        "max_pixels": str(limits.most_pixels(limits.MAX_PIXELS, 1)),
    }
    return av.open(_Cursor(source), "r", format=container, options=options)
