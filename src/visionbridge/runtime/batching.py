"""Grouping work into batches, and doing no piece of it twice."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.geometry.rule import Rule
from visionbridge.runtime.features import Array

_BYTES_IN_FLIGHT = 2**30  # about eight photos of 12 megapixels, or two of 48
_WORTH_A_THREAD = 2**19  # bytes: a thumbnail takes less time than handing it over does


class BatchKey(NamedTuple):
    """What the items of one batch must have in common, since they share the graph's other inputs."""

    grid: tuple[int, int] | None = None
    """A picture's rows and columns of merged patches. None for a tile."""
    instruction: tuple[int, ...] | None = None
    frames: int = 1

    def batch(self, rule: Rule, items: Array) -> Batch:
        tables = dict(_grid_tables(rule, *self.grid)) if self.grid else {}
        if self.instruction is not None:
            tables["instruction"] = np.array(self.instruction, np.int32)
        return Batch(items, tables)


@lru_cache(maxsize=64)
def _grid_tables(rule: Rule, rows: int, columns: int) -> dict[str, np.ndarray]:
    return rule.tables(rows, columns)


def split_items(
    plan: PreprocessingPlan, tiles: Array, instruction: tuple[int, ...] | None
) -> list[tuple[BatchKey, Array]]:
    """One image's tiles as items for the tower: all of its tiles under one key, or each picture under its own."""
    if not plan.native:
        return [(BatchKey(None, instruction), tiles)]
    if plan.frames > 1:
        return [(BatchKey(plan.grid, instruction, plan.frames), tiles[None])]
    pieces, start = [], 0
    for cut in plan.cuts:
        end = start + cut.rows * cut.columns
        pieces.append((BatchKey((cut.rows, cut.columns), instruction), tiles[None, start:end]))
        start = end
    return pieces


def windows[T](items: Iterable[T], weight: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Consecutive groups of about `limit` in weight. A group is given out before the next item is asked for."""
    window: list[T] = []
    total = 0.0
    for item in items:
        window.append(item)
        last = weight(item)
        total += last
        if total + last > limit:
            yield window
            window, total = [], 0.0
    if window:
        yield window


def even_slices(count: int, limit: int) -> list[slice]:
    """The fewest slices of at most `limit`, all about as long, since a short remainder wastes a whole batch."""
    parts = -(-count // limit)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@cache
def _workers(process: int, threads: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "visionbridge")


def in_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int, memory: Callable[[T], int]
) -> Iterator[R]:
    """`map` on a thread pool, only so far ahead of the reader that memory stays flat, however many cores there are.

    `memory` gives the bytes that an item takes while it is worked on. One that is over the limit goes alone.
    """
    remaining = iter(items)
    first = list(islice(remaining, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    pending: deque[tuple[Future[R], int]] = deque()
    ahead, in_flight = min(2 * threads, 32), 0
    try:
        for item in chain(first, remaining):
            if (needed := memory(item)) < _WORTH_A_THREAD and not pending:
                yield function(item)
                continue
            while pending and (len(pending) > ahead or in_flight + needed > _BYTES_IN_FLIGHT):
                in_flight -= pending[0][1]
                yield pending.popleft()[0].result()
            pending.append((_workers(os.getpid(), threads).submit(function, item), needed))
            in_flight += needed
        while pending:
            yield pending.popleft()[0].result()
    finally:
        for future, _ in pending:
            future.cancel()


class Repeats(NamedTuple):
    firsts: list[int]
    """The index of each different tile."""
    positions: list[int]
    """For every tile, the position of its equal in `firsts`."""


def find_repeats(tiles: Array) -> Repeats | None:
    """None if the tiles all differ. A sum picks the candidates, and every byte of them is compared.

    On a GPU the host waits twice, however many are equal, unless different tiles have the same sum.
    """
    if len(tiles) == 1:
        return None
    flat = tiles.reshape(len(tiles), -1)
    words = flat.view(f"u{math.gcd(flat.shape[1], 8)}")
    sums, originals = words.sum(axis=1).tolist(), list(range(len(tiles)))
    unsettled = list(originals)
    while unsettled:
        first_with = {sums[index]: index for index in reversed(unsettled)}
        pairs = [(index, first_with[sums[index]]) for index in unsettled if first_with[sums[index]] != index]
        if not pairs:
            break
        verdicts = np.stack([(words[index] == words[first]).all(axis=0, keepdims=True) for index, first in pairs])
        unsettled = []
        for (index, first), (is_equal,) in zip(pairs, verdicts.tolist(), strict=True):
            if is_equal:
                originals[index] = first
            else:
                unsettled.append(index)
    positions = {original: position for position, original in enumerate(dict.fromkeys(originals))}
    return Repeats(list(positions), [positions[one] for one in originals]) if len(positions) < len(tiles) else None
