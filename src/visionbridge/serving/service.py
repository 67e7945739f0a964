"""What the service does with a request, wherever it is hosted: admit it, read it, encode it, send it and count it."""

import asyncio
import hmac
import ipaddress
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from visionbridge.errors import BackendError, VisionBridgeError
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.storage.bulk import file_metadata, usual_tokens
from visionbridge.runtime.storage.files import file_parts
from visionbridge.serving.batcher import Batcher
from visionbridge.serving.budget import Budget, Share
from visionbridge.serving.costs import Part, Work, plan_work
from visionbridge.serving.metrics import Metrics
from visionbridge.serving.replies import refusal, send_file
from visionbridge.serving.requests import Refusal, image_requests

T = TypeVar("T")
_BODY_SECONDS, _WAITING_SECONDS, _PATIENCE_SECONDS = 60, 60, 0.1
_SLOW_BODY_SECONDS = 2
"""When the queue is full, a body that has taken this long gives up its place to a new request."""
_INLINE_BYTES = 2**18
"""A larger body is parsed on a thread, so that other requests go on."""
_BODIES_SHARE, _PART_SHARE = 1 / 3, 1 / 4
"""Of the memory: the most for bodies that are still arriving or waiting, and for several images in one part."""
_FULL = "The service is full. Try again shortly."


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    """Requests in the service at once."""
    max_body: int = 64 * 2**20
    batch_tokens: int | None = None
    """A call of the tower takes images until it has this many."""
    max_memory: int = 2 * 2**30
    """For all requests' bodies, decoded pixels, embeddings and unsent replies."""


class Service:
    def __init__(self, encoder: Encoder, limits: Limits, api_key: str | None, loopback_only: bool = False) -> None:
        geometry_of(encoder.manifest)
        self.encoder, self._limits, self._metadata = encoder, limits, file_metadata(encoder)
        self._key, self._loopback_only = api_key.encode() if api_key else None, loopback_only
        self._memory = Budget(limits.max_memory)
        # Bodies alone must not fill the memory, or none of their requests could start.
        self._bodies = Budget(max(int(limits.max_memory * _BODIES_SHARE), 2 * limits.max_body))
        self._admitted = 0
        self._reading: dict[asyncio.Timeout, float] = {}
        self._batch_tokens = limits.batch_tokens or usual_tokens(encoder)
        self.metrics = Metrics(lambda: self._admitted, lambda: self._memory.used)
        self.batcher = Batcher(encoder, self._batch_tokens, self.metrics.observe_call)

    def authorize(self, request: Request) -> None:
        if self._loopback_only and not _is_loopback(request):
            raise Refusal(403, "This service has no API key, so it answers only its own machine.")
        if self._key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
                raise Refusal(401, "Send the API key as `Authorization: Bearer KEY`.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """One request to encode, as an ASGI application. It keeps its place and its memory until its reply has left."""
        request, start = Request(scope, receive), time.perf_counter()
        try:
            self.authorize(request)
            self._check_room(request)
            self._admitted += 1
            try:
                with self._memory.share() as memory:
                    parts = await self._encode(request, memory)
                    self.metrics.observe_success(time.perf_counter() - start)
                    memory.resize(min(sum(map(len, parts)), memory.size))
                    await send_file(send, parts)
            finally:
                self._admitted -= 1
        except (VisionBridgeError, ClientDisconnect) as error:
            response = refusal(error, self.encoder.bundle.folder)
        else:
            return
        self.metrics.observe_refusal(response.status_code)
        await response(scope, receive, send)

    def _check_room(self, request: Request) -> None:
        if int(request.headers.get("content-length", 0)) > self._limits.max_body:
            raise self._too_large()
        if self._admitted >= self._limits.max_queue:
            oldest, started = next(iter(self._reading.items()), (None, 0))
            if oldest is None or oldest.expired() or time.monotonic() - started < _SLOW_BODY_SECONDS:
                raise Refusal(429, _FULL)
            del self._reading[oldest]
            oldest.reschedule(0)

    def _too_large(self) -> Refusal:
        return Refusal(413, f"The body may have {self._limits.max_body} bytes.")

    async def _encode(self, request: Request, memory: Share) -> list[bytes | memoryview]:
        with self._bodies.share() as waiting:
            work = await self._plan(request, memory, waiting)
            if (needed := memory.size + work.memory) > self._memory.largest:
                raise Refusal(
                    413,
                    f"The request needs {needed >> 20:,} MiB, and one may have {self._memory.largest >> 20:,}. "
                    "Send fewer or smaller images, or a smaller max_tokens.",
                )
            if not memory.resize(needed):
                await self._wait_for_memory(request, memory, needed)
        images: list[ImageFeatures] = []
        for part in work.parts:  # each goes to the back of the queue, so other requests take their turns in between
            if images and await request.is_disconnected():
                raise ClientDisconnect
            images += await self._run(request, part)
        return file_parts({str(index): image for index, image in enumerate(images)}, self._metadata)

    async def _plan(self, request: Request, *shares: Share) -> Work:
        body = await self._read(request, shares)
        query = request.query_params if request.scope["query_string"] else {}

        def plan() -> Work:
            images = image_requests(self.encoder, request.headers.get("content-type", ""), body, query)
            return plan_work(images, self._batch_tokens, int(self._memory.size * _PART_SHARE))

        return plan() if len(body) <= _INLINE_BYTES else await asyncio.to_thread(plan)

    async def _read(self, request: Request, shares: tuple[Share, ...]) -> bytes:
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS) as deadline:
                self._reading[deadline] = time.monotonic()
                async for chunk in request.stream():
                    size += len(chunk)
                    if size > min(self._limits.max_body, self._memory.largest):
                        raise self._too_large()
                    if not all(share.resize(size) for share in shares):
                        raise Refusal(429, _FULL)
                    chunks.append(chunk)
        except TimeoutError as error:
            raise Refusal(408, "The body came too slowly.") from error
        finally:
            self._reading.pop(deadline, None)
        return b"".join(chunks)

    async def _wait_for_memory(self, request: Request, memory: Share, needed: int) -> None:
        granted = self._memory.wait(memory, needed)
        try:
            async with asyncio.timeout(_WAITING_SECONDS):
                await _while_connected(request, granted)
        except TimeoutError as error:
            raise Refusal(429, _FULL) from error
        finally:
            granted.cancel()

    async def _run(self, request: Request, part: Part) -> list[ImageFeatures]:
        ticket = self.batcher.submit(part)
        try:
            outcome = await _while_connected(request, ticket.outcome)
        except ClientDisconnect:
            if not self.batcher.withdraw(ticket):
                await asyncio.wait([ticket.outcome])  # its memory is in use until then
            raise
        except asyncio.CancelledError:
            self.batcher.withdraw(ticket)
            raise
        if isinstance(outcome, Exception):
            raise outcome if isinstance(outcome, VisionBridgeError) else BackendError(repr(outcome))
        return outcome


async def _while_connected(request: Request, future: "asyncio.Future[T]") -> T:
    while not (await asyncio.wait([future], timeout=_PATIENCE_SECONDS))[0]:
        if await request.is_disconnected():
            raise ClientDisconnect
    return future.result()


def _is_loopback(request: Request) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(request.client.host if request.client else "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return False
