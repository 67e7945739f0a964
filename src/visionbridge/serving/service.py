"""What the service does for every request, wherever it is hosted: admit it, read it, encode it, send and count it."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from visionbridge.errors import BackendError, VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.storage.bulk import usual_tokens
from visionbridge.runtime.video_requests import Request as AnyRequest
from visionbridge.runtime.video_requests import VideoRequest
from visionbridge.serving.batcher import Batcher
from visionbridge.serving.budget import Budget, Share
from visionbridge.serving.costs import Part, Work, plan_work
from visionbridge.serving.metrics import Metrics
from visionbridge.serving.replies import GONE, Reply
from visionbridge.serving.requests import Refusal

_BODY_SECONDS, _WAITING_SECONDS, _PATIENCE_SECONDS = 60, 60, 0.1
_SLOW_BODY_SECONDS = 2
"""When the queue is full, a body that has taken this long gives up its place to a new request."""
_INLINE_BYTES = 2**18
"""A larger body is parsed on a thread, so that other requests go on."""
_BODIES_SHARE, _PART_SHARE = 1 / 3, 1 / 4
"""Of the memory: the most for bodies that are still arriving or waiting, and for several images in one part."""
_FULL = "The service is full. Try again shortly."
_request_log = log.getChild("requests")


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    """Requests in the service at once."""
    max_body: int = 64 * 2**20
    """For a request's body and the files that are fetched for it, together."""
    batch_tokens: int | None = None
    """A call of the tower takes images until it has this many."""
    max_memory: int = 2 * 2**30
    """For all requests' bodies, decoded pixels, embeddings and unsent replies."""


class Service:
    def __init__(self, encoder: Encoder, limits: Limits, api_key: str | None, loopback_only: bool = False) -> None:
        geometry_of(encoder.manifest)
        self.encoder, self.limits = encoder, limits
        self._key, self._loopback_only = api_key.encode() if api_key else None, loopback_only
        self.memory = Budget(limits.max_memory)
        # Bodies alone must not fill the memory, or none of their requests could start.
        self._bodies = Budget(max(int(limits.max_memory * _BODIES_SHARE), 2 * limits.max_body))
        self._admitted = 0
        self.reading: dict[asyncio.Timeout, float] = {}
        """The deadline of each body that is arriving, and when it began."""
        self.batch_tokens = limits.batch_tokens or usual_tokens(encoder)
        self.metrics = Metrics(lambda: self._admitted, lambda: self.memory.used)
        self.batcher = Batcher(encoder, self.batch_tokens, self.metrics.observe_call)

    def authorize(self, request: Request) -> None:
        if self._loopback_only and not _is_loopback(request):
            raise Refusal(403, "This service has no API key, so it answers only its own machine.")
        if self._key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
                raise Refusal(401, "Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def serve(
        self,
        route: str,
        handle: Callable[["Exchange"], Awaitable[None]],
        refuse: Callable[[Exception, Path], Response],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """One request. It keeps its place and its memory until its reply has left."""
        start, failure = time.perf_counter(), None
        with self.memory.share() as memory, self._bodies.share() as waiting:
            exchange = Exchange(self, Request(scope, receive), send, memory, waiting)
            try:
                self.authorize(exchange.request)
                self._check_room(exchange.request)
                self._admitted += 1
                try:
                    await handle(exchange)
                finally:
                    self._admitted -= 1
            except Exception as error:
                failure = refuse(error, self.encoder.bundle.folder)
        status, seconds = failure.status_code if failure else exchange.status, time.perf_counter() - start
        self.metrics.observe_request(status, seconds, exchange.generated)
        # Nothing that the client wrote is logged.
        counts = exchange.images, exchange.image_tokens, exchange.generated
        _request_log.info("%s %d %.3fs images=%d image_tokens=%d generated_tokens=%d", route, status, seconds, *counts)
        if failure and not exchange.status and status != GONE:
            await failure(scope, receive, send)

    def _check_room(self, request: Request) -> None:
        if int(request.headers.get("content-length", 0)) > self.limits.max_body:
            raise _too_large(self.limits)
        if self._admitted >= self.limits.max_queue:
            oldest, started = next(iter(self.reading.items()), (None, 0))
            if oldest is None or oldest.expired() or time.monotonic() - started < _SLOW_BODY_SECONDS:
                raise Refusal(429, _FULL)
            del self.reading[oldest]
            oldest.reschedule(0)


class Exchange(Reply):
    """One admitted request, with its share of the memory. A route's handler takes it through these steps in order."""

    def __init__(self, service: Service, request: Request, send: Send, memory: Share, waiting: Share) -> None:
        super().__init__(send)
        self.service, self.request, self._memory, self._waiting = service, request, memory, waiting
        self._received, self._copies = 0, 1
        self.images = self.image_tokens = self.generated = 0

    async def read_body(self, copies: int = 1) -> bytes:
        """`copies` is how many times the body's size it takes to parse it."""
        chunks, self._copies = [], copies
        try:
            async with asyncio.timeout(_BODY_SECONDS) as deadline:
                self.service.reading[deadline] = time.monotonic()
                async for chunk in self.request.stream():
                    self.take_in(len(chunk))
                    chunks.append(chunk)
        except TimeoutError as error:
            raise Refusal(408, "The body came too slowly.") from error
        finally:
            self.service.reading.pop(deadline, None)
        return b"".join(chunks)

    def take_in(self, size: int) -> None:
        """Count bytes that have arrived against the limits."""
        self._received += size
        held = self._received * self._copies
        if self._received > self.service.limits.max_body or held > self.service.memory.largest:
            raise _too_large(self.service.limits)
        if not (self._memory.resize(held) and self._waiting.resize(held)):
            raise Refusal(429, _FULL)

    async def compute[T](self, work: Callable[[], T], is_long: bool = False) -> T:
        """Work that grows with the request: on a thread, unless handing it over would take longer than doing it."""
        return await asyncio.to_thread(work) if is_long or self._received > _INLINE_BYTES else work()

    async def plan(self, images: Sequence[AnyRequest]) -> Work:
        service = self.service
        return await self.compute(
            partial(plan_work, images, service.batch_tokens, int(service.memory.size * _PART_SHARE))
        )

    async def encode(self, work: Work, further_bytes: int = 0) -> list[ImageFeatures]:
        """Wait for the memory that the work and the rest of the request need, and then for the tower."""
        largest = self.service.memory.largest
        if (needed := self._memory.size + work.memory + further_bytes) > largest:
            raise Refusal(
                413,
                f"The request needs {needed >> 20:,} MiB, and one may have {largest >> 20:,}. "
                "Send fewer or smaller images, or a smaller max_tokens.",
            )
        if not self._memory.resize(needed):
            await self._wait_for_memory(needed)
        self._waiting.resize(0)
        images: list[ImageFeatures] = []
        for part in work.parts:  # each goes to the back of the queue, so other requests take their turns in between
            if images and await self.request.is_disconnected():
                raise ClientDisconnect
            images += await self._run(part)
        self.images, self.image_tokens = len(images), sum(len(image.embeddings) for image in images)
        self._memory.resize(needed - work.memory + work.reply_bytes)
        return images

    def keep_only(self, size: int) -> None:
        """Give back all but this much of the request's memory."""
        self._memory.resize(min(size, self._memory.size))

    async def while_connected[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Its result. It is cancelled if the client leaves first."""
        task = asyncio.ensure_future(work)
        try:
            return await self._outcome(task)
        finally:
            task.cancel()

    async def _outcome[T](self, future: "asyncio.Future[T]") -> T:
        while not (await asyncio.wait([future], timeout=_PATIENCE_SECONDS))[0]:
            # Once a reply is whole, a server reports a disconnection too.
            if await self.request.is_disconnected() and not self.is_whole:
                self.has_left = True
                raise ClientDisconnect
        return future.result()

    async def _wait_for_memory(self, needed: int) -> None:
        granted = self.service.memory.wait(self._memory, needed)
        try:
            async with asyncio.timeout(_WAITING_SECONDS):
                await self._outcome(granted)
        except TimeoutError as error:
            raise Refusal(429, _FULL) from error
        finally:
            granted.cancel()

    async def _run(self, part: Part) -> list[ImageFeatures]:
        batcher = self.service.batcher
        ticket = batcher.submit(part)
        try:
            outcome = await self._outcome(ticket.outcome)
        except (ClientDisconnect, asyncio.CancelledError) as error:
            for video in (request for request in part.requests if isinstance(request, VideoRequest)):
                video.cancelled.set()
            if not batcher.withdraw(ticket) and isinstance(error, ClientDisconnect):
                await asyncio.wait([ticket.outcome])  # its memory is in use until then
            raise
        if isinstance(outcome, Exception):
            raise outcome if isinstance(outcome, VisionBridgeError) else BackendError(repr(outcome))
        return outcome


def _too_large(limits: Limits) -> Refusal:
    return Refusal(413, f"The body may have {limits.max_body} bytes, with any files that are fetched for it.")


def _is_loopback(request: Request) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(request.client.host if request.client else "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return False
