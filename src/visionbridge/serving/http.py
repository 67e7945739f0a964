"""`visionbridge serve`: the service's routes, and its socket."""

import ipaddress
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from visionbridge import __version__
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder
from visionbridge.serving.requests import SETTINGS, Refusal
from visionbridge.serving.service import MEDIA_TYPE, Limits, Service, refusal

_ROUTE = "/v1/encode"
_BINARY = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"images": {"type": "array", "items": _BINARY}}}
_ENCODE = {
    "parameters": [
        {"name": name, "in": "query", "description": text, "schema": {"type": kind}}
        for name, (kind, text) in SETTINGS.items()
    ],
    "requestBody": {
        "required": True,
        "content": {MEDIA_TYPE: {"schema": _BINARY}, "multipart/form-data": {"schema": _FILES}},
    },
}
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "safetensors, with `0`, `1` and so on for the images", "content": {MEDIA_TYPE: {}}},
    400: {"description": "An image or a setting is bad"},
    401: {"description": "The API key is missing or wrong"},
    408: {"description": "The body came too slowly"},
    413: {"description": "The body is too large, or has too many images"},
    429: {"description": "The queue is full"},
}


def create_app(encoder: Encoder, limits: Limits | None = None, api_key: str | None = None) -> ASGIApp:
    service = Service(encoder, limits or Limits(), api_key)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.batcher.close()

    # The pages that FastAPI would add load their scripts from another site.
    app = FastAPI(title="visionbridge", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_exception_handler(Refusal, lambda _, error: refusal(error))
    app.post(_ROUTE, summary="Encode images", response_class=Response, responses=_REPLIES, openapi_extra=_ENCODE)(
        service.encode
    )

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "backend": encoder.backend, "precision": encoder.precision}

    @app.get("/metrics", response_class=Response, dependencies=[Depends(service.authorize)])
    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    async def shortcut(scope: Scope, receive: Receive, send: Send) -> None:
        """Past FastAPI's layers, which cost a quarter of what the server adds to a request."""
        if scope["type"] == "http" and (scope["method"], scope["path"]) == ("POST", _ROUTE):
            await (await service.encode(Request(scope, receive)))(scope, receive, send)
        else:
            await app(scope, receive, send)

    return shortcut


def bind(host: str, port: int, open_to_all: bool) -> socket.socket:
    """Before the tower is loaded, so that a bad address is known at once. `open_to_all` allows any address."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (open_to_all or ipaddress.ip_address(address[0]).is_loopback):
            raise VisionBridgeError(
                f"Other machines could reach {host}, so it needs an API key. Set VISIONBRIDGE_API_KEY, or pass "
                "--no-api-key to let anyone in."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise VisionBridgeError(f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}.") from error
    return listener


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM, after which the requests that were admitted are answered."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False))
    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises them again once it has stopped
        signal.signal(number, server.handle_exit)
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
