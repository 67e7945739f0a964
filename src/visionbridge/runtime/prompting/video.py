"""The text that replaces a video's marker, with its frames' times and numbers."""

from collections.abc import Callable
from datetime import timedelta

import numpy as np

from visionbridge.bundle.text import VideoLayout
from visionbridge.runtime.features import ImageFeatures

_SMALL = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
_TENS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"


def item_times(layout: VideoLayout, video: ImageFeatures) -> np.ndarray:
    """The time of each frame or, where frames are paired, the middle of each pair's."""
    assert video.timestamps is not None
    times = np.pad(video.timestamps, (0, -len(video.timestamps) % layout.frames), "edge").reshape(-1, layout.frames)
    return np.asarray((times[:, 0] + times[:, -1]) / 2)


def item_seconds(layout: VideoLayout, video: ImageFeatures) -> np.float32:
    """From one item to the next, in float32, as the model rounds it."""
    return np.float32(layout.frames / (video.rate or 1))


def video_text(layout: VideoLayout, video: ImageFeatures, frame_text: Callable[[int], str] | None = None) -> str:
    """`frame_text` writes an item of so many embeddings, if that is more than its placeholders."""
    assert video.timestamps is not None
    times, tokens = item_times(layout, video).tolist(), len(video.embeddings) - layout.end.count("{row}")
    count = tokens // len(times)
    item = layout.item.replace("{rows}", frame_text(count) if frame_text else layout.placeholder * count)
    items = (
        item.replace("{number}", str(number))
        .replace("{seconds}", f"{time:.1f}")
        .replace("{clock}", f"{int(time // 60):02d}:{int(time % 60):02d}")
        .replace("{first_seconds}", f"{first:.1f}")
        .replace("{first_whole_seconds}", str(int(first)))
        for number, (time, first) in enumerate(zip(times, video.timestamps[:: layout.frames], strict=True), 1)
    )
    start = layout.start.replace("{count}", in_words(len(video.timestamps)))
    start = start.replace("{duration}", str(timedelta(seconds=int(video.duration or 0))))
    return start + layout.separator.join(items) + layout.end.replace("{row}", layout.placeholder)


def in_words(number: int) -> str:
    """In British English, below a million."""
    for size, name in (1000, "thousand"), (100, "hundred"):
        if number >= size:
            rest = number % size
            tail = "" if not rest else (" and " if rest < 100 else ", ") + in_words(rest)
            return f"{in_words(number // size)} {name}{tail}"
    tens, ones = divmod(number, 10)
    return _SMALL[number] if number < 20 else _TENS[tens - 2] + f"-{_SMALL[ones]}" * bool(ones)
