"""Recent images' embeddings, keyed by content and bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from visionbridge.runtime.features import ImageFeatures


class FeatureCache:
    """Least recently used out first. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, ImageFeatures] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> ImageFeatures | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def admitted(self, entries: Iterable[tuple[Hashable, ImageFeatures]]) -> dict[Hashable, ImageFeatures]:
        """Those that would still be here after all had been put in order, so that the rest need not be copied."""
        trial = FeatureCache(self.capacity)
        for key, features in entries:
            trial.put(key, features)
        return trial._entries

    def put(self, key: Hashable, features: ImageFeatures) -> None:
        with self._lock:
            if key in self._entries or features.nbytes > self.capacity:
                return
            self._entries[key] = features
            self.size += features.nbytes
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1].nbytes
