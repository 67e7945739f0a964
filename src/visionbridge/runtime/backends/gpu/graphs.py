"""The tower as it is launched for one shape, and which shapes get a CUDA graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from visionbridge.bundle.batches import Batch, Shapes
from visionbridge.runtime.backends.gpu import DeviceArray

_GRAPHS, _SIGHTINGS, _COUNTED_SHAPES = 8, 3, 1024


@dataclass(frozen=True)
class Launch:
    """The tower, ready for one shape."""

    inputs: Batch
    embeddings: DeviceArray
    """`[batch, tokens, hidden]`, float32."""
    launch: Callable[[], None]
    """Queues the work that fills `embeddings` from `inputs`."""
    owner: object = None
    """What must live for as long as `launch` may be called."""

    def warm_up(self) -> None:
        """Launch before the inputs are filled. The tables still hold another shape's indices, so they are zeroed."""
        for table in self.inputs.tables.values():
            table.fill(0)
        self.launch()


class Runner(Protocol):
    """A tower on one stream. It takes its working memory and its buffers when it is made."""

    def prepare(self, shapes: Shapes, profile: int) -> Launch:
        """Valid until the next is prepared."""

    def capture(self, shapes: Shapes, profile: int) -> Launch:
        """The same as a CUDA graph, which stays valid."""


class RecurringShapes:
    """The first few shapes to recur are captured, for good: evicting would capture without end under mixed traffic."""

    def __init__(self, runner: Runner, graphs: int = _GRAPHS, sightings: int = _SIGHTINGS) -> None:
        self._runner, self._graphs, self._sightings = runner, graphs, sightings
        self.captured: dict[Shapes, Launch] = {}
        self._seen: Counter[Shapes] = Counter()

    def __call__(self, shapes: Shapes, profile: int) -> Launch:
        if shapes not in self.captured and len(self.captured) < self._graphs:
            if len(self._seen) >= _COUNTED_SHAPES:
                self._seen.clear()
            self._seen[shapes] += 1
            if self._seen[shapes] >= self._sightings:
                self.captured[shapes] = self._runner.capture(shapes, profile)
        return self.captured.get(shapes) or self._runner.prepare(shapes, profile)
