"""Which shapes get a CUDA graph."""

from collections import Counter
from collections.abc import Callable

from visionbridge.bundle.batches import Shapes
from visionbridge.runtime.device.lane import Pass

_GRAPHS, _SIGHTINGS, _COUNTED_SHAPES = 8, 3, 1024


class RecurringShapes:
    """The first few shapes to recur are captured, for good: evicting would capture without end under mixed traffic."""

    def __init__(self, general: Callable[[Shapes], Pass], capture: Callable[[Shapes], Pass]) -> None:
        self._general, self._capture = general, capture
        self.captured: dict[Shapes, Pass] = {}
        self._seen: Counter[Shapes] = Counter()

    def __call__(self, shape: Shapes) -> Pass:
        if shape not in self.captured and len(self.captured) < _GRAPHS:
            if len(self._seen) >= _COUNTED_SHAPES:
                self._seen.clear()
            self._seen[shape] += 1
            if self._seen[shape] >= _SIGHTINGS:
                self.captured[shape] = self._capture(shape)
        return self.captured.get(shape) or self._general(shape)
