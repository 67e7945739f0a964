"""The lane of a backend whose inputs and rows are numpy arrays."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.manifest import Precision
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.batching import even_slices, find_repeats, in_parallel, windows
from visionbridge.runtime.geometry.plans import Plan
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.tiling import make_tiles

_WINDOW_BYTES = 96 * 2**20


@dataclass(frozen=True)
class HostLane:
    tower: Callable[[Batch], np.ndarray]
    precision: Precision
    max_batch: Callable[[tuple[int, ...]], int]
    threads: int

    def tiles(self, jobs: Iterable[Job]) -> Iterator[tuple[list[tuple[Job, Plan]], np.ndarray]]:
        def prepare(job: Job) -> tuple[Job, Plan, np.ndarray]:
            image = job.source.decode()
            plan = job.plan(*image.size)
            return job, plan, make_tiles(image, plan, self.threads)

        prepared = in_parallel(prepare, jobs, self.threads, Job.preparing_bytes)
        for window in windows(prepared, lambda item: math.prod(item[1].shape), _WINDOW_BYTES):
            yield [item[:2] for item in window], self.join([item[2] for item in window])

    def join(self, items: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(items) if len(items) > 1 else items[0]

    def run(self, batch: Batch, merge_equal: bool = False) -> np.ndarray:
        if merge_equal and (repeats := find_repeats(batch.items)):
            return self.run(batch[repeats.firsts])[repeats.positions]
        parts = even_slices(len(batch), self.max_batch(batch.items.shape[1:]))
        rows = self.join([self.tower(batch[part]) for part in parts])
        if not np.isfinite(rows).all():
            raise NotFiniteError(self.precision)
        return rows

    def finish(self) -> None:
        """`run` returns finished rows."""

    def copy(self, rows: np.ndarray, on_device: bool = False) -> np.ndarray:
        return rows.copy()
