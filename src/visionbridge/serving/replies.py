"""What the service sends: embeddings, a piece at a time and against a deadline, or the cause of a refusal."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from visionbridge.serving.messages import for_client, is_our_fault
from visionbridge.serving.requests import Refusal

MEDIA_TYPE = "application/octet-stream"
SEND_SECONDS = 15
"""A client has this long to take each piece."""
_PIECE_BYTES = 2**20
_GONE = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Deferred(Response):
    """For a framework that wants a response: it lets an ASGI application read the request and answer it."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def send_file(send: Send, parts: Sequence[bytes | memoryview]) -> None:
    """It is broken off if the client stops reading. The parts are not joined, and the server holds only a piece."""
    size = sum(map(len, parts))
    headers = [(b"content-length", b"%d" % size), (b"content-type", MEDIA_TYPE.encode())]
    with suppress(TimeoutError):
        async with asyncio.timeout(SEND_SECONDS) as deadline:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            if size <= _PIECE_BYTES:
                await send({"type": "http.response.body", "body": b"".join(parts)})
                return
            for piece in _pieces(parts):  # each waits until the one before has left
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                deadline.reschedule(asyncio.get_running_loop().time() + SEND_SECONDS)
            await send({"type": "http.response.body", "body": b""})


def _pieces(parts: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield bytes(part[start : start + _PIECE_BYTES])


def refusal(error: Exception, bundle: Path) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_GONE)
    status = error.status if isinstance(error, Refusal) else 500 if is_our_fault(error) else 400
    return JSONResponse({"detail": for_client(error, bundle)}, status, _HEADERS.get(status))
