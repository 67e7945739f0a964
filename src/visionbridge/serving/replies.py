"""What the service sends: a reply, a piece at a time and against a deadline, or the cause of a refusal."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from visionbridge.serving.messages import for_client, is_our_fault
from visionbridge.serving.requests import Refusal

MEDIA_TYPE = "application/octet-stream"
SEND_SECONDS = 15
"""A client has this long to take each piece."""
_PIECE_BYTES = 2**20
GONE = 499
"""The status that is counted for a client that left."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Deferred(Response):
    """For a framework that wants a response: it lets an ASGI application read the request and answer it."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Reply:
    """It is broken off if the client stops reading."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status = 0
        """It stays 0 until the reply has begun."""
        self.is_whole = self.has_left = False

    async def reply(self, media_type: str, parts: Sequence[bytes | memoryview]) -> None:
        """The parts are not joined, and the server holds only a piece of them at a time."""
        size = sum(map(len, parts))
        await self.start_reply(200, media_type, size)
        if size <= _PIECE_BYTES:
            await self.send_piece(b"".join(parts), is_last=True)
            return
        for piece in _pieces(parts):
            await self.send_piece(piece)
        await self.send_piece(b"", is_last=True)

    async def start_reply(self, status: int, media_type: str, size: int | None = None) -> None:
        headers = [(b"content-type", media_type.encode("latin-1"))]
        if size is None:  # a proxy must pass each piece on as it comes
            headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        else:
            headers.append((b"content-length", b"%d" % size))
        self.status = status
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})

    async def send_piece(self, piece: bytes, is_last: bool = False) -> None:
        """It waits until the piece before has left."""
        self.is_whole = is_last
        await self._deliver({"type": "http.response.body", "body": piece, "more_body": not is_last})

    async def _deliver(self, message: Message) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send(message)
        except OSError as error:  # a timeout is one too
            self.has_left = True
            raise ClientDisconnect from error


def _pieces(parts: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield bytes(part[start : start + _PIECE_BYTES])


def refusal(
    error: Exception, bundle: Path, body: Callable[[int, str], object] = lambda status, message: {"detail": message}
) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=GONE)
    status = error.status if isinstance(error, Refusal) else 500 if is_our_fault(error) else 400
    return JSONResponse(body(status, for_client(error, bundle)), status, _HEADERS.get(status))
