"""What the service does with a request, wherever it is hosted: admit it, read it, encode it and count it."""

import asyncio
import hmac
import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from visionbridge.errors import BackendError, VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder
from visionbridge.runtime.jobs import geometry_of
from visionbridge.runtime.saving import usual_tokens
from visionbridge.serving.batcher import Batcher
from visionbridge.serving.requests import Refusal, jobs_of

MEDIA_TYPE = "application/octet-stream"
_BODY_SECONDS, _PATIENCE_SECONDS = 60, 0.1
_HELD_BODIES = 16
_GONE = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    """Requests in the service at once. Their bodies may fill 16 times `max_body`."""
    max_body: int = 64 * 2**20
    batch_tokens: int | None = None
    """A call of the tower takes requests until it has this many."""


class Service:
    def __init__(self, encoder: Encoder, limits: Limits, api_key: str | None) -> None:
        geometry_of(encoder.manifest)
        self.encoder, self.registry = encoder, CollectorRegistry()
        self._limits, self._key = limits, api_key.encode() if api_key else None
        self._admitted = self._held_bytes = 0
        named = {"namespace": "visionbridge", "registry": self.registry}
        self._requests = Counter("requests", "Requests to encode, by status.", ["status"], **named)  # type: ignore[arg-type]
        self._seconds = Histogram("request_seconds", "From a request's start to its rows.", **named)  # type: ignore[arg-type]
        self._images = Histogram("batch_images", "Images in a call.", buckets=[1, 2, 4, 8, 16, 32, 64], **named)  # type: ignore[arg-type]
        self._tokens = Counter("tokens", "Rows asked of the tower.", **named)  # type: ignore[arg-type]
        Gauge("queue", "Requests in the service.", **named).set_function(lambda: self._admitted)  # type: ignore[arg-type]
        ProcessCollector(registry=self.registry)
        self._served = self._requests.labels("200")
        self.batcher = Batcher(encoder, limits.batch_tokens or usual_tokens(encoder), self._observe)

    def _observe(self, images: int, tokens: int) -> None:
        self._images.observe(images)
        self._tokens.inc(tokens)

    def authorize(self, request: Request) -> None:
        if self._key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
                raise Refusal(401, "Send the API key as `Authorization: Bearer KEY`.")

    async def encode(self, request: Request) -> Response:
        start = time.perf_counter()
        try:
            self.authorize(request)
            outcome = await self._admit(request)
        except (VisionBridgeError, ClientDisconnect) as error:
            outcome = error
        if isinstance(outcome, bytes):
            self._served.inc()
            self._seconds.observe(time.perf_counter() - start)
            return Response(outcome, media_type=MEDIA_TYPE)
        response = refusal(outcome)
        self._requests.labels(str(response.status_code)).inc()
        return response

    async def _admit(self, request: Request) -> bytes | Exception:
        limits, chunks, size = self._limits, [], 0
        too_large = Refusal(413, f"The body may have {limits.max_body} bytes.")
        if int(request.headers.get("content-length", 0)) > limits.max_body:
            return too_large
        if self._admitted >= limits.max_queue:
            return Refusal(429, "The queue is full. Try again shortly.")
        self._admitted += 1
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    size, self._held_bytes = size + len(chunk), self._held_bytes + len(chunk)
                    if size > limits.max_body:
                        return too_large
                    if self._held_bytes > _HELD_BODIES * limits.max_body:
                        return Refusal(429, "The queue is full. Try again shortly.")
                    chunks.append(chunk)
            query = request.query_params if request.scope["query_string"] else {}
            jobs = jobs_of(self.encoder, request.headers.get("content-type", ""), b"".join(chunks), query)
            del chunks
            reply = self.batcher.submit(jobs)
            try:
                while not (await asyncio.wait([reply], timeout=_PATIENCE_SECONDS))[0]:
                    if await request.is_disconnected():
                        return ClientDisconnect()
                return reply.result()
            finally:
                reply.cancel()
        except TimeoutError:
            return Refusal(408, f"The body did not arrive in {_BODY_SECONDS} seconds.")
        finally:
            self._admitted, self._held_bytes = self._admitted - 1, self._held_bytes - size


def refusal(error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_GONE)
    if isinstance(error, BackendError) or not isinstance(error, VisionBridgeError):
        log.error("%r", error)
        return JSONResponse({"detail": "The encoder failed. The service's log has the cause."}, 500)
    status = error.status if isinstance(error, Refusal) else 400
    return JSONResponse({"detail": str(error)}, status, _HEADERS.get(status))
