"""The lane of a backend whose inputs and rows are numpy arrays."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from visionbridge.bundle.manifest import Geometry, Precision
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.batching import even_slices, find_repeats, in_parallel, windows
from visionbridge.runtime.geometry import Plan, plan_image
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.tiling import make_tiles

_WINDOW_TILES = 128


@dataclass(frozen=True)
class HostLane:
    tower: Callable[[np.ndarray], np.ndarray]
    precision: Precision
    max_batch: Callable[[tuple[int, ...]], int]

    def tiles(self, sources: Iterable[ImageSource], geometry: Geometry) -> Iterator[tuple[list[Plan], np.ndarray]]:
        def prepare(source: ImageSource) -> tuple[Plan, np.ndarray]:
            image = source.decode()
            plan = plan_image(geometry, *image.size)
            return plan, make_tiles(image, plan)

        for window in windows(in_parallel(prepare, sources), lambda item: item[0].tiles, _WINDOW_TILES):
            plans, tiles = zip(*window, strict=True)
            yield list(plans), np.concatenate(tiles) if len(tiles) > 1 else tiles[0]

    def run(self, inputs: np.ndarray, merge_equal: bool = False) -> np.ndarray:
        if merge_equal and (repeats := find_repeats(inputs)):
            return self.run(inputs[repeats.firsts])[repeats.positions]
        parts = even_slices(len(inputs), self.max_batch(inputs.shape[1:]))
        rows = np.concatenate([self.tower(inputs[part]) for part in parts])
        if not np.isfinite(rows).all():
            raise NotFiniteError(self.precision)
        return rows

    def finish(self) -> None:
        """`run` returns finished rows."""

    def copy(self, rows: np.ndarray, on_device: bool = False) -> np.ndarray:
        return rows.copy()
