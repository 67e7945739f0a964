"""Plans the decoding: which packets the wanted frames need, and how threads share them."""

from typing import NamedTuple

import numpy as np

from visionbridge.runtime.media.video.index import Index

MOST_REORDERED = 16
"""How far from its place in decoding order H.264 and HEVC allow a frame to be shown."""

_MOST_WORKERS = 8
_MOST_CODEC_THREADS = 16


class Run(NamedTuple):
    """Packets that are decoded in one go, and need none from outside."""

    start: int
    """The keyframe that the wanted frames follow."""
    last: int
    wanted: list[int]
    """The packets of the wanted frames, in display order."""


class Sharing(NamedTuple):
    workers: int
    """How many runs are decoded side by side."""
    codec_threads: int
    """How many frames each worker's decoder works on at once."""


def plan_runs(index: Index, frames: np.ndarray) -> list[Run]:
    """`frames` are increasing indices."""
    stamps, keys = index.packets.stamps, np.flatnonzero(index.packets.is_key)
    wanted = index.shown[frames]
    groups = np.searchsorted(keys, wanted, "right") - 1
    # In an open GOP, a frame that is shown before its keyframe also needs the GOP before.
    groups = np.maximum(groups - (stamps[wanted] < stamps[keys[groups]]), 0)
    edges = np.flatnonzero(np.diff(groups, prepend=-1))
    margin = MOST_REORDERED if index.is_counted else 0
    return [
        Run(int(keys[groups[edge]]), min(int(packets.max()) + margin, len(stamps) - 1), packets.tolist())
        for edge, packets in zip(edges, np.split(wanted, edges)[1:], strict=True)
    ]


def look_ahead(threads: int) -> int:
    """How many frames may wait for the consumer."""
    return max(8, 2 * min(threads, _MOST_WORKERS))


def share_threads(runs: list[Run], threads: int) -> Sharing:
    """Runs side by side cost the least. A decoder's own threads take over where runs are few, uneven or dense."""
    lengths = [run.last - run.start + 1 for run in runs]
    balanced = sum(lengths) // max(lengths)
    unblocked = look_ahead(threads) * len(runs) // sum(len(run.wanted) for run in runs)
    return _sharing(max(1, min(threads, _MOST_WORKERS, balanced, unblocked)), threads)


def possible_sharings(threads: int) -> list[Sharing]:
    return [_sharing(workers, threads) for workers in range(1, min(threads, _MOST_WORKERS) + 1)]


def _sharing(workers: int, threads: int) -> Sharing:
    # A skipped packet takes a decoder's thread for its turn, and about half are skipped, so there are twice as many.
    each = 1 if workers == threads else 2 * min(threads, 2 * _MOST_CODEC_THREADS) // workers
    return Sharing(workers, min(each, _MOST_CODEC_THREADS, 2 * _MOST_CODEC_THREADS // workers))
