"""`visionbridge serve`: the service's routes, and its socket."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from visionbridge import __version__
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Encoder
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.replies import MEDIA_TYPE, SEND_SECONDS, refusal
from visionbridge.serving.requests import SETTINGS, Refusal
from visionbridge.serving.routes import COMPLETIONS, ENCODE, MODELS, Routes
from visionbridge.serving.service import Limits, Service

_GRACE_SECONDS, _LAST_CALL_SECONDS = 20, 3  # within the 30 that orchestrators allow after SIGTERM
_BINARY = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"images": {"type": "array", "items": _BINARY}}}
_REPLIES = {
    "200": {"description": "safetensors, with `0`, `1` and so on for the images", "content": {MEDIA_TYPE: {}}},
    "400": {"description": "An image or a setting is bad"},
    "401": {"description": "The API key is missing or wrong"},
    "408": {"description": "The body came too slowly"},
    "413": {"description": "The request has too many images, or needs too much memory"},
    "429": {"description": "The service is full"},
}
_ENCODE_SCHEMA = {
    "summary": "Encode images",
    "operationId": "encode_v1_encode_post",
    "parameters": [
        {"name": name, "in": "query", "description": text, "schema": {"type": kind}}
        for name, (kind, text) in SETTINGS.items()
    ],
    "requestBody": {
        "required": True,
        "content": {MEDIA_TYPE: {"schema": _BINARY}, "multipart/form-data": {"schema": _FILES}},
    },
    "responses": _REPLIES,
}
_OPENAI = {"responses": {"200": {"description": "As in OpenAI's API"}}}
_CHAT_PATHS = {
    COMPLETIONS: {"post": {"summary": "Complete a chat", **_OPENAI}},
    MODELS: {"get": {"summary": "List the models", **_OPENAI}},
}


class App:
    """An ASGI application. It serves `Routes` itself, since FastAPI's layers would add a third to its overhead."""

    def __init__(self, service: Service, chat: ChatSettings | None = None) -> None:
        self.service, self.routes = service, Routes(service, chat)
        self._others = _other_routes(service, has_chat=chat is not None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.routes.find(scope["method"], scope["path"]) if scope["type"] == "http" else None
        await (app or self._others)(scope, receive, send)


def create_app(
    encoder: Encoder, limits: Limits | None = None, api_key: str | None = None, chat: ChatSettings | None = None
) -> App:
    return App(Service(encoder, limits or Limits(), api_key), chat)


def _other_routes(service: Service, has_chat: bool) -> FastAPI:
    encoder = service.encoder

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.batcher.close(_LAST_CALL_SECONDS)

    # The pages that FastAPI would add load their scripts from another site.
    app = FastAPI(title="visionbridge", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_exception_handler(Refusal, lambda _, error: refusal(error, encoder.bundle.folder))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "backend": encoder.backend, "precision": encoder.precision}

    @app.get("/metrics", response_class=Response, dependencies=[Depends(service.authorize)])
    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def schema() -> dict[str, Any]:
        generated = FastAPI.openapi(app)
        return generated | {
            "paths": {ENCODE: {"post": _ENCODE_SCHEMA}, **(_CHAT_PATHS if has_chat else {}), **generated["paths"]}
        }

    app.openapi = schema  # type: ignore[method-assign]  # FastAPI's documented way to extend it
    return app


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
        # Closing a connection waits for what is unsent, so only the kernel can drop a client that never reads it.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SEND_SECONDS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise VisionBridgeError(f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}.") from error
    return listener


def serve(app: App, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM, after which the requests that were admitted have a while to be answered."""
    settings: dict[str, Any] = {"log_level": "warning", "access_log": False, "proxy_headers": False}
    server = uvicorn.Server(
        uvicorn.Config(
            partial(_until_stopped, app), interface="asgi3", timeout_graceful_shutdown=_GRACE_SECONDS, **settings
        )
    )
    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises them again once it has stopped
        signal.signal(number, server.handle_exit)
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if not app.service.batcher.close(0) or (app.routes.chat and app.routes.chat.is_busy):
        os._exit(0)  # a model cannot be interrupted, and would crash if Python were taken apart around it


async def _until_stopped(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except asyncio.CancelledError:  # uvicorn's way to end the requests that are left
        with suppress(RuntimeError):  # its reply has begun
            await refusal(Refusal(503, "The service is stopping."), app.service.encoder.bundle.folder)(
                scope, receive, send
            )
