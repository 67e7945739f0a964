"""Chat completions from a vLLM server, which is sent the embeddings of each image or video in its place."""

import os
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from typing import Any

import httpx
import msgspec

from visionbridge.errors import VisionBridgeError, summary
from visionbridge.integrations.vllm import chat_part, require_image_embeds, require_video_embeds
from visionbridge.progress import log
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.prompting.messages import Conversation, one_turn, read_messages
from visionbridge.serving.chat.attachments import requests_for
from visionbridge.serving.chat.completions import event, openai_refusal
from visionbridge.serving.chat.fetching import Fetcher
from visionbridge.serving.chat.parameters import read_json, unsupported
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.requests import Refusal
from visionbridge.serving.service import Exchange

KEY_VARIABLE = "VISIONBRIDGE_LLM_API_KEY"
_ABOUT_PIXELS = "mm_processor_kwargs", "media_io_kwargs"
"""vLLM would apply these to images, and it gets none."""
_TIMEOUT = httpx.Timeout(600, connect=10)
_SAMPLE = "Is this the model's own vocabulary? 12 + 34 = 46."
_USE_PLUGIN = "Run the tower inside vLLM instead, by setting VISIONBRIDGE_BUNDLE."
_BODY_COPIES = 4
"""The embeddings as a file, as base64 in bytes and in a string, and in the body."""


class Relay:
    is_busy = False

    def __init__(self, encoder: Encoder, url: str, settings: ChatSettings) -> None:
        """Raises unless the server takes this bundle's embeddings."""
        require_image_embeds(encoder, _USE_PLUGIN)
        if settings.model_name or settings.context or settings.adapter:
            raise VisionBridgeError("With a URL, the model's name, context and adapter are vLLM's own. Set them there.")
        self._encoder, self._settings, self._fetcher = encoder, settings, Fetcher(settings.media_hosts)
        self._url = url.rstrip("/").removesuffix("/v1")
        # The client's own key is for this service, and is never passed on.
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._parameters = self._check_server()

    async def models(self, exchange: Exchange) -> None:
        await exchange.while_connected(self._pass_on(exchange, "GET", "/v1/models", b""))

    async def complete(self, exchange: Exchange) -> None:
        fields, conversation = await exchange.compute(partial(self._read, await exchange.read_body(copies=3)))
        settings, count = self._settings, conversation.images
        options = self._encoder.options(settings.max_tokens, settings.reduction, None, count > 1)
        work = await exchange.plan(await requests_for(conversation, options, exchange, self._fetcher))
        features = await exchange.encode(work, further_bytes=_BODY_COPIES * work.reply_bytes)
        body = await exchange.compute(partial(self._body, fields, conversation, features), is_long=bool(features))
        del fields, conversation, work, features
        exchange.keep_only(len(body))
        await exchange.while_connected(self._pass_on(exchange, "POST", "/v1/chat/completions", body))

    def _read(self, body: bytes) -> tuple[dict[str, Any], Conversation]:
        fields = read_json(body)
        for name in fields:
            if name in _ABOUT_PIXELS or (self._parameters and name not in self._parameters):
                raise unsupported(name)
        conversation = read_messages(fields.pop("messages", None), self._encoder.manifest)
        if conversation.images < len(conversation.attachments):
            require_video_embeds(self._encoder, _USE_PLUGIN)
        return fields, conversation

    def _body(self, fields: dict[str, Any], conversation: Conversation, features: list[ImageFeatures]) -> bytes:
        """Each part is written anew, so that a client cannot have vLLM fetch a URL or load a tensor of its own."""
        images, messages = iter(features), list(map(self._encoder.template.escaped, conversation.messages))
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                message["content"] = [
                    p if p["type"] == "text" else chat_part(self._encoder, next(images)) for p in parts
                ]
        return msgspec.json.encode(fields | {"messages": messages})

    async def _pass_on(self, exchange: Exchange, method: str, path: str, body: bytes) -> None:
        """Each piece is sent as it comes. Closing the connection, as cancelling does, makes vLLM stop."""
        request = self._client.build_request(method, self._url + path, content=body)
        try:
            async with aclosing(await self._client.send(request, stream=True)) as reply:
                if reply.status_code in (401, 403):
                    raise httpx.HTTPStatusError(f"it refuses {KEY_VARIABLE}", request=request, response=reply)
                await exchange.start_reply(reply.status_code, reply.headers.get("content-type", "application/json"))
                async for piece in reply.aiter_raw():
                    await exchange.send_piece(piece)
        except httpx.HTTPError as error:
            log.error("The LLM's server failed: %r", error)
            failure = Refusal(502, "The LLM's server did not answer. The service's log has the cause.")
            if exchange.status and reply.headers.get("content-type", "").startswith("text/event-stream"):
                body = bytes(openai_refusal(failure, self._encoder.bundle.folder).body)
                await exchange.send_piece(b"\n\n" + event(body), is_last=True)
            raise failure from error
        await exchange.send_piece(b"", is_last=True)

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        # Idle connections are dropped before vLLM's five seconds are up, or a request could be sent on a closing one.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4)
        return httpx.AsyncClient(headers=self._headers, timeout=_TIMEOUT, limits=limits, trust_env=False)

    def _check_server(self) -> frozenset[str]:
        """Ask it one question about a synthetic image. Returns the parameters that it knows, if it says."""
        encoder = self._encoder
        with self._reaching(), httpx.Client(headers=self._headers, timeout=_TIMEOUT, trust_env=False) as client:

            def ask(path: str, body: bytes | None = None) -> Any:
                reply = client.request("POST" if body else "GET", self._url + path, content=body)
                if not reply.is_success:
                    raise VisionBridgeError(
                        f"The LLM's server answered {reply.status_code} at {path}: {reply.text[:300]} It must be vLLM "
                        f"with this bundle's model and --enable-mm-embeds. Put any key for it in {KEY_VARIABLE}."
                    )
                return reply.json()

            model = {"model": ask("/v1/models")["data"][0]["id"]}
            text = _SAMPLE + encoder.text.placeholder
            theirs = ask("/tokenize", msgspec.json.encode(model | {"prompt": text, "add_special_tokens": False}))
            if theirs["tokens"] != encoder.tokenize(text):
                raise VisionBridgeError("The LLM's server has another model than this bundle's: its tokens are others.")
            conversation, settings = read_messages(one_turn(_SAMPLE, [None])), self._settings
            features = encoder.encode(scene(64, 64, 0), max_tokens=settings.max_tokens, reduction=settings.reduction)
            ask("/v1/chat/completions", self._body(model | {"max_tokens": 1}, conversation, features))
            schema = client.get(f"{self._url}/openapi.json")
            known = schema.json()["components"]["schemas"]["ChatCompletionRequest"] if schema.is_success else {}
            return frozenset(known.get("properties", ()))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise VisionBridgeError(f"Cannot reach the LLM's server: {summary(error)}. Start vLLM first.") from error
        except (LookupError, TypeError, ValueError) as error:
            raise VisionBridgeError(f"The LLM's server does not answer as vLLM does ({error!r}).") from error
