"""Recent images' rows, keyed by content and bounded in bytes."""

import threading
from collections import OrderedDict

from visionbridge.runtime.features import ImageFeatures


class FeatureCache:
    """Least recently used out first. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[bytes, ImageFeatures] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> ImageFeatures | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, features: ImageFeatures) -> None:
        with self._lock:
            if key in self._entries or features.embeddings.nbytes > self.capacity:
                return
            self._entries[key] = features
            self.size += features.embeddings.nbytes
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1].embeddings.nbytes
