"""A video file: its frames' times, and the frames themselves on demand."""

import os
from collections.abc import Generator, Iterable
from numbers import Integral
from typing import Self

import numpy as np

from visionbridge.environment import choose_threads, require
from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.runtime.media.decoding import naming
from visionbridge.runtime.media.video.demuxing import Source
from visionbridge.runtime.media.video.index import read_index
from visionbridge.runtime.media.video.limits import MAX_FRAMES
from visionbridge.runtime.media.video.runs import MOST_REORDERED, look_ahead, plan_runs, possible_sharings
from visionbridge.runtime.media.video.workers import Workers

VideoInput = str | os.PathLike[str] | bytes | bytearray | memoryview

_LONGEST_NAME = 256
_INDEX_BYTES_PER_PACKET = 200  # ours, and that of one of FFmpeg's demuxers


class VideoFile:
    """An open video. Opening lists its frames without decoding them, and a file is never read into memory.

    Args:
        source: A path, or a file's bytes.
        name: What errors call it. The default is the path.

    Attributes:
        times: The second at which each frame is shown, in display order and from 0. It is float64 and read-only.
        duration: Seconds from the start of the first frame to the end of the last.
        fps: The average rate, which is the number of frames over the duration.
        size: The width and height of an upright frame.

    Raises:
        VisionBridgeError: It is not a video that can be read, is cut or damaged, or is over a limit.
        UnavailableError: The `video` extra is not installed.
    """

    def __init__(self, source: VideoInput, name: str | None = None) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self.name = name or (str(source) if is_path and len(str(source)) <= _LONGEST_NAME else "the video")
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            raise VisionBridgeError(f"Cannot read {self.name}: it is a {type(source).__name__}, not a path or bytes.")
        require(f"Reading {self.name}", "video")
        with naming(self.name):
            self._source = Source(bytes(source) if isinstance(source, bytearray | memoryview) else source)
            try:
                self._index = read_index(self._source)
            except BaseException:
                self._source.close()
                raise
        self._working: set[Workers] = set()
        self.times, self.duration = self._index.times, self._index.duration
        self.fps = len(self.times) / self.duration
        width, height = self._index.stored_size
        self.size = (height, width) if self._index.turn.transposes else (width, height)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop any decoding and close the file. Frames that were handed out stay valid."""
        for workers in list(self._working):
            workers.close()
        self._source.close()

    def memory(self, threads: int | None = None) -> int:
        """About the most bytes that one call of `frames` holds at a time, beside the frames that its caller keeps."""
        threads = choose_threads(threads)
        pixels, packets = self.size[0] * self.size[1], self._index.packets
        # With its motion vectors, a frame of 8-bit 4:2:0 takes 2 bytes a pixel, and one of 10 bits takes 4.
        frame = (2 if self._index.is_8_bit_420 else 4) * pixels + packets.largest
        worker = 2 * 3 * pixels + _INDEX_BYTES_PER_PACKET * len(packets.offsets)
        decoding = max(
            workers * (worker + (MOST_REORDERED + codec_threads) * frame)
            for workers, codec_threads in possible_sharings(threads)
        )
        return decoding + (look_ahead(threads) + 1) * 3 * pixels

    def frames(self, indices: Iterable[int], threads: int | None = None) -> Generator[np.ndarray, None, None]:
        """Decode some frames, on other threads and a few ahead of the caller. Dropping the iterator stops that.

        Args:
            indices: Positions in `times`. They must not decrease, and may repeat.
            threads: How many cores to use. The default is all that the process may.

        Returns:
            For each index, a contiguous `[height, width, 3]` uint8 RGB array that belongs to the caller.

        Raises:
            VisionBridgeError: The indices are wrong. While iterating, a frame or one that it needs is damaged.
        """
        wanted = np.array(list(indices))
        if wanted.size and (
            wanted.ndim != 1
            or wanted.dtype.kind not in "iu"
            or (wanted[1:] < wanted[:-1]).any()
            or not 0 <= wanted[0] <= wanted[-1] < len(self.times)
        ):
            raise VisionBridgeError(
                f"The frames of {self.name} are numbered 0 to {len(self.times) - 1} and must be asked for in order, "
                f"not as {shortened(wanted.tolist())}."
            )
        return self._frames(wanted, choose_threads(threads))

    def _frames(self, wanted: np.ndarray, threads: int) -> Generator[np.ndarray, None, None]:
        if not wanted.size:
            return
        distinct, repeats = np.unique(wanted, return_counts=True)
        workers = Workers(self._source, self._index, plan_runs(self._index, distinct), threads)
        self._working.add(workers)
        try:
            workers.start()
            for count in repeats:
                with naming(self.name):
                    pixels = workers.take()
                for _ in range(count - 1):
                    yield pixels.copy()
                yield pixels
        finally:
            workers.close()
            self._working.discard(workers)


def load_video(source: VideoInput, frames: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Decode frames that are evenly spread over a video's frames, from its first to its last.

    Args:
        source: The path or the bytes of an MP4, MOV, MKV, WebM or AVI file.
        frames: How many to take. A video that has fewer gives each of its frames once.

    Returns:
        The upright RGB frames as `[n, height, width, 3]` uint8, and the second at which each is shown, as float64.

    Raises:
        VisionBridgeError: It is not a video that can be read, is cut or damaged, or is over a limit.
        UnavailableError: The `video` extra is not installed.
    """
    if isinstance(frames, bool) or not isinstance(frames, Integral) or not 1 <= frames <= MAX_FRAMES:
        raise VisionBridgeError(f"frames must be a whole number from 1 to {MAX_FRAMES:,}, not {shortened(frames)}.")
    with VideoFile(source) as video:
        indices = np.linspace(0, len(video.times) - 1, min(frames, len(video.times))).round().astype(np.int64)
        with naming(video.name):  # there may not be the memory
            stacked = np.empty((len(indices), video.size[1], video.size[0], 3), np.uint8)
        for place, pixels in enumerate(video.frames(indices)):
            stacked[place] = pixels
        return stacked, video.times[indices]
