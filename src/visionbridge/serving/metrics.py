"""What the service counts, for Prometheus."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self, queue: Callable[[], float], memory: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        named: dict[str, Any] = {"namespace": "visionbridge", "registry": self.registry}
        self._requests = Counter("requests", "Requests, by status.", ["status"], **named)
        self._seconds = Histogram("request_seconds", "From a request's start to the end of its reply.", **named)
        self._images = Histogram("batch_images", "Images in a call.", buckets=[1, 2, 4, 8, 16, 32, 64], **named)
        self._tokens = Counter("tokens", "Embeddings asked of the tower.", **named)
        self._generated = Counter("generated_tokens", "Tokens from an LLM in this process.", **named)
        Gauge("queue", "Requests in the service.", **named).set_function(queue)
        Gauge("reserved_bytes", "The part of the memory budget that requests hold.", **named).set_function(memory)
        ProcessCollector(registry=self.registry)
        self._served = self._requests.labels("200")

    def observe_call(self, images: int, tokens: int) -> None:
        self._images.observe(images)
        self._tokens.inc(tokens)

    def observe_request(self, status: int, seconds: float, generated: int) -> None:
        (self._served if status == 200 else self._requests.labels(str(status))).inc()
        if status == 200:
            self._seconds.observe(seconds)
        if generated:
            self._generated.inc(generated)
