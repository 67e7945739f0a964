"""Gathers waiting requests into calls of the encoder, by their number of tokens."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.saving import describe_rows
from visionbridge.runtime.storage import dump_features

# One prepares its images while the other is in the tower.
_WORKERS = 2
_MOST_REQUESTS = 64
Outcome = bytes | Exception


@dataclass(frozen=True)
class _Request:
    jobs: Sequence[Job]
    reply: "asyncio.Future[Outcome]"


class Batcher:
    """No request waits for others to come: a call takes those that queued up during the last."""

    def __init__(self, encoder: Encoder, batch_tokens: int, observe: Callable[[int, int], None]) -> None:
        """`observe` is told each call's images and tokens."""
        self._encoder, self._batch_tokens, self._observe = encoder, batch_tokens, observe
        self._metadata = describe_rows(encoder)
        self._waiting: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._workers = [threading.Thread(target=self._work, name="batcher", daemon=True) for _ in range(_WORKERS)]
        for worker in self._workers:
            worker.start()

    def submit(self, jobs: Sequence[Job]) -> "asyncio.Future[Outcome]":
        """The reply's body, or the error. If the future is cancelled while it waits, the work is never done."""
        request = _Request(jobs, asyncio.get_running_loop().create_future())
        self._waiting.put(request)
        return request.reply

    def close(self) -> None:
        """Finish what is waiting, and stop."""
        self._waiting.put(None)
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while self._call():
            pass

    def _call(self) -> bool:
        """False once it is closed. A function of its own, so that an idle worker holds no request's memory."""
        batch: list[_Request] = []
        tokens, request = 0, self._waiting.get()
        while request is not None:
            if not request.reply.cancelled():
                try:
                    tokens += sum(job.tokens() for job in request.jobs)
                    batch.append(request)
                except Exception as error:
                    _deliver([request], [error])
            if tokens >= self._batch_tokens or len(batch) == _MOST_REQUESTS:
                break
            try:
                request = self._waiting.get_nowait()
            except queue.Empty:
                break
        if batch:
            self._observe(sum(len(one.jobs) for one in batch), tokens)
            _deliver(batch, self._encode(batch))
        if request is None:
            self._waiting.put(None)  # for the other workers
        return request is not None

    def _encode(self, batch: Sequence[_Request]) -> list[Outcome]:
        try:
            return [
                result
                if isinstance(result, VisionBridgeError)
                else dump_features({str(index): image for index, image in enumerate(result)}, self._metadata)
                for result in self._encoder.run_each([request.jobs for request in batch])
            ]
        except Exception as error:  # a worker must outlive any request
            if len(batch) > 1:
                return [outcome for request in batch for outcome in self._encode([request])]
            log.exception("A request failed")
            return [error]


def _deliver(requests: Sequence[_Request], outcomes: Sequence[Outcome]) -> None:
    def resolve() -> None:
        for request, outcome in zip(requests, outcomes, strict=True):
            if not request.reply.done():
                request.reply.set_result(outcome)

    if not (loop := requests[0].reply.get_loop()).is_closed():
        loop.call_soon_threadsafe(resolve)
