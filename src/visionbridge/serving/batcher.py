"""Gathers the waiting parts of requests into calls of the encoder, by their number of tokens."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.serving.costs import Part

# One prepares its images while the other is in the tower.
_WORKERS = 2
_MOST_PARTS = 64
Outcome = list[ImageFeatures] | Exception


@dataclass(frozen=True, eq=False)
class Ticket:
    part: Part
    outcome: "asyncio.Future[Outcome]"


class Batcher:
    """No part waits for others to come: a call takes those that queued up during the last.

    An image that alone has more tokens than a call may take long, so only one worker at a time takes such images.
    """

    def __init__(self, encoder: Encoder, batch_tokens: int, observe: Callable[[int, int], None]) -> None:
        """`observe` is told each call's images and tokens."""
        self._encoder, self._batch_tokens, self._observe = encoder, batch_tokens, observe
        self._changed = threading.Condition()
        self._ordinary: deque[Ticket] = deque()
        self._oversized: deque[Ticket] = deque()
        self._is_closed = self._runs_oversized = False
        self._workers: list[threading.Thread] = []
        self._process: int | None = None

    def submit(self, part: Part) -> Ticket:
        if self._process != os.getpid():  # not before, since threads do not survive a fork
            self._process = os.getpid()
            self._workers = [threading.Thread(target=self._work, name="batcher", daemon=True) for _ in range(_WORKERS)]
            for worker in self._workers:
                worker.start()
        loop = asyncio.get_running_loop()
        ticket = Ticket(part, loop.create_future())
        with self._changed:
            self._queue_of(part).append(ticket)
        loop.call_soon(self._wake)  # after the other requests that have already arrived, so that they share a call
        return ticket

    def withdraw(self, ticket: Ticket) -> bool:
        """False if a worker has taken it, and then its outcome still comes."""
        with self._changed:
            if is_waiting := ticket in (queue := self._queue_of(ticket.part)):
                queue.remove(ticket)
        return is_waiting

    def close(self, seconds: float) -> bool:
        """Drop what is waiting, and stop. False if a call was still running after this long."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + seconds
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))
        return not any(worker.is_alive() for worker in self._workers)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _queue_of(self, part: Part) -> deque[Ticket]:
        return self._oversized if part.tokens > self._batch_tokens else self._ordinary

    def _work(self) -> None:
        while self._call():
            pass

    def _call(self) -> bool:
        """False once it is closed. A function of its own, so that an idle worker holds no request's memory."""
        with self._changed:
            while not (self._is_closed or (batch := self._take())):
                self._changed.wait()
            if self._is_closed:
                return False
        tokens = sum(ticket.part.tokens for ticket in batch)
        self._observe(sum(len(ticket.part.requests) for ticket in batch), tokens)
        outcomes = self._encode(batch)
        if self._queue_of(batch[0].part) is self._oversized:
            with self._changed:
                self._runs_oversized = False
        _deliver(batch, outcomes)
        return True

    def _take(self) -> list[Ticket]:
        if self._oversized and not self._runs_oversized:
            self._runs_oversized = True
            return [self._oversized.popleft()]
        batch, tokens = list[Ticket](), 0
        while self._ordinary and tokens < self._batch_tokens and len(batch) < _MOST_PARTS:
            batch.append(self._ordinary.popleft())
            tokens += batch[-1].part.tokens
        return batch

    def _encode(self, batch: Sequence[Ticket]) -> Sequence[Outcome]:
        outcomes = self._encoder.run_each([ticket.part.requests for ticket in batch])
        for error in outcomes:
            if isinstance(error, Exception) and not isinstance(error, VisionBridgeError):
                log.error("A request failed", exc_info=error)
                error.__traceback__ = None  # it would keep the request's images alive
        return outcomes


def _deliver(batch: Sequence[Ticket], outcomes: Sequence[Outcome]) -> None:
    def resolve() -> None:
        for ticket, outcome in zip(batch, outcomes, strict=True):
            ticket.outcome.set_result(outcome)

    if not (loop := batch[0].outcome.get_loop()).is_closed():
        loop.call_soon_threadsafe(resolve)
