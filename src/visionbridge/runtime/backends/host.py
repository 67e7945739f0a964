"""The base of every backend that takes and gives numpy arrays. Images are then resized on the CPU."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from PIL import Image

from visionbridge.bundle.batches import Batch
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.backends.base import Backend, NotFiniteError
from visionbridge.runtime.batching import Repeats, even_slices
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.tiling import make_tiles
from visionbridge.runtime.requests import ImageRequest
from visionbridge.runtime.session import PlannedImage, Session, Window

_WINDOW_BYTES = 96 * 2**20
# On a CPU, a batch of more than one 512 x 512 tile is no faster, and only takes more memory.
_BATCH_VALUES = 2**20


class HostBackend(Backend):
    """A subclass needs only `run_batch` and `close`."""

    batch_values = _BATCH_VALUES
    """About how many input values one batch has."""

    @abstractmethod
    def run_batch(self, batch: Batch) -> np.ndarray:
        """Run the graph once, on the whole batch. Several threads may call it at once.

        Returns:
            `[batch, tokens, hidden]` in float32, as a new array.

        Raises:
            ClosedError: After `close`.
            BackendError: If the library fails.
        """

    def max_batch(self, item: tuple[int, ...]) -> int:
        return max(self.batch_values // math.prod(item), 1)

    def session(self) -> AbstractContextManager[Session]:
        return nullcontext(HostSession(self, self.threads))


@dataclass(frozen=True)
class HostSession:
    backend: HostBackend
    threads: int

    def memory(self, request: ImageRequest) -> int:
        return request.preparing_bytes()

    def decode(self, source: ImageSource) -> Image.Image:
        return source.decode()

    def preprocess(self, image: Image.Image, plan: PreprocessingPlan) -> np.ndarray:
        return make_tiles(image, plan, self.threads)

    def share_of_group(self, image: PlannedImage) -> float:
        return math.prod(image.plan.shape) / _WINDOW_BYTES

    def make_tiles(self, group: Sequence[PlannedImage]) -> list[Window]:
        return [Window(group, self.join([image.pixels for image in group]))]

    def join(self, items: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(items) if len(items) > 1 else items[0]

    def run(self, batch: Batch, repeats: Repeats | None = None) -> np.ndarray:
        if repeats:
            return self.run(batch[repeats.firsts])[repeats.positions]
        parts = even_slices(len(batch), self.backend.max_batch(batch.items.shape[1:]))
        embeddings = self.join([self.backend.run_batch(batch[part]) for part in parts])
        if not np.isfinite(embeddings).all():
            raise NotFiniteError(self.backend.precision)
        return embeddings

    def finish(self) -> None:
        """There is nothing to wait for, since `run` returns finished embeddings."""

    def copy(self, array: np.ndarray, on_device: bool = False) -> np.ndarray:
        return array.copy()
