"""Which of a video's frames a model takes. The arithmetic is that of the models' processors, rounding and all."""

import numpy as np

from visionbridge.bundle.video import Sampling


def frame_count(sampling: Sampling, total: int, rate: float, fps: float | None, frames: int | None) -> int:
    """How many to take of `total` frames that play at `rate` a second. `fps` or `frames` replaces the default."""
    if sampling.follows_clock and frames is None and fps is None:
        return _completed(sampling, len(_by_clock(sampling, total, rate)))
    if frames is not None:
        count = round(frames / sampling.multiple) * sampling.multiple
    elif (wanted := fps or _default_fps(sampling, total / rate)) is None:
        count = sampling.most
    else:
        exact = total / rate * wanted
        count = max(round(exact) if sampling.spacing == "truncated" else int(exact), sampling.fewest)
        count = count if fps else min(count, sampling.most)  # a rate that the caller chose is kept
    count = min(max(count, sampling.multiple), total)
    return count - count % sampling.multiple or count


def frame_indices(sampling: Sampling, total: int, rate: float, count: int) -> np.ndarray:
    """Where the model follows a clock, any other count than its own is spread as under `starts`."""
    if sampling.follows_clock and count == _completed(sampling, len(own := _by_clock(sampling, total, rate))):
        return own
    numbers, step = np.arange(count), total / count
    if sampling.spacing == "starts" or sampling.follows_clock:
        return numbers * total // count
    if sampling.spacing in ("steps", "centres"):  # torch works these out in float64, and stores them in float32
        places = (numbers * step + (step / 2 if sampling.spacing == "centres" else 0)).astype(np.float32)
        return np.minimum(places.astype(np.int64), total - 1)
    first, last = 0, total - 1
    if sampling.margin and total / rate - 2 * sampling.margin > sampling.most * (sampling.fps or 1):
        inner = int(sampling.margin * rate), min(int(total - sampling.margin * rate), last)
        first, last = inner if inner[1] - inner[0] >= count - 1 else (first, last)
    even = np.linspace(first, last, count)
    return (even.round() if sampling.spacing == "rounded" else even).astype(np.int64)


def _default_fps(sampling: Sampling, duration: float) -> float | None:
    return next((fps for seconds, fps in sampling.short_fps if duration <= seconds), sampling.fps)


def _completed(sampling: Sampling, count: int) -> int:
    """A processor that follows a clock repeats its last frame to fill a pair, and sizes the frames for that count."""
    return count + -count % sampling.multiple


def _by_clock(sampling: Sampling, total: int, rate: float) -> np.ndarray:
    """The frames of GLM's processors, which take each once, and of MiniCPM's, which repeats those of a slow video."""
    duration = total / rate
    fps = _default_fps(sampling, duration)
    assert fps is not None
    if sampling.spacing == "tenths":
        seconds = np.arange(np.ceil(duration * fps)) / fps
        if duration * fps > sampling.most:
            seconds = np.linspace(0, int(duration / 0.1) - 1, sampling.most, dtype=np.int64) / 10
        return np.minimum((seconds * rate).astype(np.int64), total - 1)
    count = min(max(int(duration * fps), 1), sampling.most)
    if sampling.spacing == "ticks":
        if duration <= sampling.most / fps:
            places: np.ndarray = np.arange(count) * rate / fps
        else:
            places = np.arange(total) if total <= count else np.linspace(0, duration, count) * rate
        return np.unique(np.minimum(np.ceil(places), total - 1).astype(np.int64))
    if total < count:
        return np.arange(total)
    # The clock's time is a running sum, whose rounding decides some frames.
    end = int(duration) if sampling.spacing == "whole_seconds" else duration - 1 / fps
    times, taken, clock = np.arange(total) * (1 / rate), [0], 1 / fps
    while clock < end and len(taken) <= count:
        if (index := max(int(times.searchsorted(clock)), taken[-1] + 1)) == total:
            break
        taken.append(index)
        clock += 1 / fps
    if len(taken) == count:
        return np.array(taken)
    return np.unique(np.linspace(0, taken[-1] if len(taken) < count else total - 1, count, dtype=np.int64))
