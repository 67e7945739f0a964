"""Which of a video's frames a model takes. The arithmetic is that of the models' processors, rounding and all."""

import numpy as np

from visionbridge.bundle.video import Sampling


def frame_count(sampling: Sampling, total: int, rate: float, fps: float | None, frames: int | None) -> int:
    """How many to take of `total` frames that play at `rate` a second. `fps` or `frames` replaces the default."""
    if frames is not None:
        count = round(frames / sampling.multiple) * sampling.multiple
    elif (wanted := fps or sampling.fps) is None:
        count = sampling.most
    else:
        exact = total / rate * wanted
        count = max(round(exact) if sampling.spacing == "truncated" else int(exact), sampling.fewest)
        count = count if fps else min(count, sampling.most)  # a rate that the caller chose is kept
    count = min(max(count, sampling.multiple), total)
    return count - count % sampling.multiple or count


def frame_indices(sampling: Sampling, total: int, rate: float, count: int) -> np.ndarray:
    numbers, step = np.arange(count), total / count
    if sampling.spacing == "starts":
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
