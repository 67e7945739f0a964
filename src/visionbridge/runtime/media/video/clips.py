"""The videos that callers give: files, and frames with their times."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import IO, Any, cast

import numpy as np

from visionbridge.errors import VisionBridgeError, shortened
from visionbridge.runtime.media.files import decode_data_url, read_open_file
from visionbridge.runtime.media.images import ImageInput, ImageSource
from visionbridge.runtime.media.video.containers import is_video
from visionbridge.runtime.media.video.file import VideoFile
from visionbridge.runtime.media.video.limits import MAX_SECONDS

VideoFileInput = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
_HEAD_BYTES = 512


@dataclass(frozen=True, eq=False)
class Video:
    """A video for `encode`, with a choice of its frames. A file's path or bytes alone get the model's own choice.

    Args:
        source: A file's path, bytes or `data:` URL, or an open file. Or frames of one size, as anything that `encode`
            takes for images, all of which are used unless `fps` or `frames` is given.
        fps: Take this many frames for each second.
        frames: Take this many frames, or all if there are fewer. A model that pairs frames may round it.
        start, end: Take only the frames that are shown from `start` and before `end`, in seconds.
        timestamps: The second at which each frame in `source` is shown, counted from the start of the recording.

    Raises:
        VisionBridgeError: A setting is out of range, or does not suit the source.
    """

    source: VideoFileInput | Sequence[ImageInput] | np.ndarray
    _: KW_ONLY
    fps: float | None = None
    frames: int | None = None
    start: float | None = None
    end: float | None = None
    timestamps: Sequence[float] | np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, kind in ("fps", Real), ("frames", Integral), ("start", Real), ("end", Real):
            value, least = getattr(self, name), "0 or more" if name == "start" else "above 0"
            is_number = isinstance(value, kind) and not isinstance(value, bool) and 0 <= cast(float, value) < 2**31
            if value is not None and not (is_number and (value or name == "start")):
                whole = "whole " * (kind is Integral)
                raise VisionBridgeError(f"A video's {name} must be a {whole}number, {least}, not {shortened(value)}.")
        if self.fps is not None and self.frames is not None:
            raise VisionBridgeError("Choose a video's frames by fps or by frames, not by both.")
        if _is_file(self.source) != (self.timestamps is None):
            raise VisionBridgeError("Frames need their timestamps, in seconds. A file has its own, and takes none.")

    def __repr__(self) -> str:
        return f"Video({shortened(self.source) if isinstance(self.source, str | os.PathLike) else '...'})"


@dataclass(frozen=True, eq=False)
class Recording:
    """A video whose frames have been listed, but not decoded."""

    name: str
    times: np.ndarray
    duration: float
    rate: float
    """Frames a second, on average."""
    size: tuple[int, int]
    frames: Callable[[np.ndarray], Iterable[np.ndarray]]
    """From indices in order to `[height, width, 3]` arrays that nothing else changes."""
    memory: int
    """About the most bytes that decoding takes."""


def open_recording(video: Video, name: str, threads: int | None = None) -> Recording:
    source: Any = video.source
    if not _is_file(source):
        return _from_frames(source, video.timestamps, name)
    if hasattr(source, "read"):
        source = read_open_file(source, name)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        source = decode_data_url(source, name)
    file = VideoFile(source, None if isinstance(source, str | os.PathLike) else name)
    frames = partial(file.frames, threads=threads)
    recording = Recording(file.name, file.times, file.duration, file.fps, file.size, frames, file.memory(threads))
    weakref.finalize(recording, file.close)
    return recording


def _from_frames(given: Any, timestamps: Any, name: str) -> Recording:
    try:
        times, frames = np.array(timestamps, np.float64), list(given)
    except (TypeError, ValueError) as error:
        raise VisionBridgeError(f"Cannot read {name}: it needs a list of frames, and one of seconds.") from error
    if times.shape != (len(frames),) or not frames:
        raise VisionBridgeError(f"Cannot read {name}: it has {len(frames)} frames and {times.size} timestamps.")
    if not (times[0] >= 0 and (np.diff(times) > 0).all() and times[-1] < MAX_SECONDS):
        raise VisionBridgeError(
            f"The timestamps of {name} must rise, from 0 or more to under {MAX_SECONDS:,} seconds. The LLM reads them "
            "as times within a recording, so count them from its start."
        )

    def pixels(index: int) -> np.ndarray:
        source = ImageSource.read(frames[index], f"frame {index} of {name}")
        return source.content if isinstance(source.content, np.ndarray) else np.asarray(source.decode())

    shape = pixels(0).shape

    def of_one_size(indices: np.ndarray) -> Iterator[np.ndarray]:
        for index in indices:
            if (frame := pixels(index)).shape != shape:
                raise VisionBridgeError(f"Frame {index} of {name} has another size than its first. Resize it.")
            yield frame

    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 1.0
    return Recording(name, times, float(times[-1]), float(rate), (shape[1], shape[0]), of_one_size, math.prod(shape))


def _is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def holds_video(value: Any) -> bool:
    """Whether one of `encode`'s inputs is a video, by its first bytes. A pipe is not read, and gives False."""
    if isinstance(value, bytes | bytearray | memoryview):
        return is_video(bytes(value[:_HEAD_BYTES]))
    with suppress(OSError, ValueError, VisionBridgeError):  # reading it as an image will name the cause
        if isinstance(value, str) and value[:5].lower() == "data:":
            return is_video(decode_data_url(value[: value.find(",") + 1 + _HEAD_BYTES], "")[:_HEAD_BYTES])
        if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # noqa: PTH113
            with open(value, "rb", buffering=0) as file:  # noqa: PTH123
                return is_video(file.read(_HEAD_BYTES))
        if hasattr(value, "read") and getattr(value, "seekable", bool)():
            value.seek(0)
            return isinstance(head := value.read(_HEAD_BYTES), bytes) and is_video(head)
    return isinstance(value, Video)


def with_frames(value: Any, settings: Mapping[str, Any]) -> Any:
    """A file as a `Video` with these settings, if it is one and there are any. A `Video` keeps its own."""
    return Video(value, **settings) if settings and not isinstance(value, Video) and holds_video(value) else value
