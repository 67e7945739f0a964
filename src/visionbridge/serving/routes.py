"""The routes that are held to the service's key, limits and metrics, wherever it is hosted."""

from functools import partial
from typing import TYPE_CHECKING

from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from visionbridge.runtime.storage.bulk import file_metadata
from visionbridge.runtime.storage.files import file_parts
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.replies import MEDIA_TYPE, refusal
from visionbridge.serving.requests import read_encode_request
from visionbridge.serving.service import Exchange, Service

if TYPE_CHECKING:
    from visionbridge.serving.chat.local import LocalChat
    from visionbridge.serving.chat.relay import Relay

ENCODE, COMPLETIONS, MODELS = "/v1/encode", "/v1/chat/completions", "/v1/models"
_IMAGES = b"\xff\xd8", b"\x89PNG"
"""Any other body may hold a video, and even a small one can take long to list."""


class Routes:
    def __init__(self, service: Service, chat: ChatSettings | None = None) -> None:
        self.service, self._metadata = service, file_metadata(service.encoder)
        self._apps = {ENCODE: ("POST", partial(service.serve, ENCODE, self._encode, refusal))}
        self.chat = None if chat is None else _open_chat(service, chat)
        if self.chat is not None:
            from visionbridge.serving.chat.completions import openai_refusal

            self._apps[COMPLETIONS] = "POST", partial(service.serve, COMPLETIONS, self.chat.complete, openai_refusal)
            self._apps[MODELS] = "GET", partial(service.serve, MODELS, self.chat.models, openai_refusal)

    def find(self, method: str, path: str) -> ASGIApp | None:
        """A host may have put a prefix before the path."""
        if (found := self._apps.get(path[path.rfind("/v1/") :])) is None:
            return None
        allowed, app = found
        return app if method == allowed else JSONResponse({"detail": "Method Not Allowed"}, 405, {"Allow": allowed})

    async def _encode(self, exchange: Exchange) -> None:
        parts = await self._encoded_file(exchange)  # apart, so that only the reply is held while it is sent
        exchange.keep_only(sum(map(len, parts)))
        await exchange.reply(MEDIA_TYPE, parts)

    async def _encoded_file(self, exchange: Exchange) -> list[bytes | memoryview]:
        request, body = exchange.request, await exchange.read_body()
        query = request.query_params if request.scope["query_string"] else {}
        read = partial(read_encode_request, self.service.encoder, request.headers.get("content-type", ""), body, query)
        images, dtype = await exchange.compute(
            read, is_long=self.service.encoder.manifest.video is not None and not body.startswith(_IMAGES)
        )
        del body, read
        features = await exchange.encode(await exchange.plan(images))
        write = partial(file_parts, {str(index): image for index, image in enumerate(features)}, self._metadata, dtype)
        return await exchange.compute(write, is_long=dtype != "float32")


def _open_chat(service: Service, settings: ChatSettings) -> "LocalChat | Relay":
    from visionbridge.integrations.generation import load_language_model
    from visionbridge.serving.chat.local import LocalChat
    from visionbridge.serving.chat.relay import Relay

    encoder = service.encoder
    encoder.options(settings.max_tokens, settings.reduction, "")
    encoder.answer_reader(())  # this parses the tokenizer and the template, which the first client would wait for
    if settings.is_url:
        return Relay(encoder, settings.llm, settings)
    llm = load_language_model(encoder, settings.llm, settings.context, settings.adapter, settings.trust_remote_code)
    return LocalChat(llm, settings.model_name or encoder.manifest.source.name, settings)
