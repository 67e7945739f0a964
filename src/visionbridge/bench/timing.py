"""Times candidates in turns, so that a drift in the machine's speed falls on all of them alike."""

import io
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from visionbridge.progress import task
from visionbridge.runtime.media.synthetic import scene


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    fastest: float
    slowest: float
    rounds: int

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        return cls(statistics.median(samples), min(samples), max(samples), len(samples))


def time_in_turns(
    title: str, candidates: Mapping[str, Callable[[], object]], rounds: int, seconds: float = 0, most: int = 200
) -> dict[str, Timing]:
    """Run each candidate `rounds` times, and then until it has run for `seconds` in all.

    Each must be warmed up, and wait for its own result.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    with task(f"Timing {title}", rounds * len(candidates)) as advance:
        for turn in range(max(most, rounds)):
            for name, run in candidates.items():
                if turn < rounds or sum(samples[name]) < seconds:
                    start = time.perf_counter()
                    run()
                    samples[name].append(time.perf_counter() - start)
                    advance(turn < rounds)
    return {name: Timing.of(times) for name, times in samples.items()}


def synthetic_jpegs(width: int, height: int, count: int) -> list[bytes]:
    """JPEGs at quality 90, with as much detail as photos. No two share a tile, so no work can be skipped."""
    pixels = np.asarray(scene(width, height, 0))
    files = []
    for index in range(count):
        file = io.BytesIO()
        Image.fromarray(np.roll(pixels, (7 * index, 13 * index), (0, 1))).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files
