"""Chat completions from an LLM in this process. It answers one request at a time, in the order that they are ready."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from visionbridge.errors import ContextError, shortened
from visionbridge.integrations.generation import Answer, LanguageModel, answer
from visionbridge.runtime import ImageFeatures, Prompt
from visionbridge.runtime.prompting.messages import Conversation, read_messages
from visionbridge.serving.chat.attachments import requests_for
from visionbridge.serving.chat.completions import DONE, Completion, event, openai_refusal
from visionbridge.serving.chat.fetching import Fetcher
from visionbridge.serving.chat.parameters import Parameters, read_json, read_parameters
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.requests import Refusal
from visionbridge.serving.service import Exchange

Generate = Callable[[Callable[[str], object], Callable[[], bool]], Answer]
_JSON, _EVENTS = "application/json", "text/event-stream"
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average over a whole prompt
_TOKENIZING_BYTES = 256  # for each character


class LocalChat:
    def __init__(self, llm: LanguageModel, name: str, settings: ChatSettings) -> None:
        self._llm, self._name, self._settings = llm, name, settings
        self._fetcher, self._created = Fetcher(settings.media_hosts), int(time.time())
        self._worker, self._running = ThreadPoolExecutor(1, "llm"), threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._running.locked()

    async def models(self, exchange: Exchange) -> None:
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "visionbridge"}
        model["max_model_len"] = self._llm.context
        await exchange.reply(_JSON, [msgspec.json.encode({"object": "list", "data": [model]})])

    async def complete(self, exchange: Exchange) -> None:
        body, encoder = await exchange.read_body(copies=3), exchange.service.encoder
        asked, conversation, text = await exchange.compute(partial(self._read, exchange, body))
        prompt, features = await self._encode(exchange, conversation, text)
        encoder.check_context(prompt, features, self._llm.context)
        completion = Completion(self._name, prompt.input_ids.shape[1])
        generate = partial(answer, self._llm, encoder, prompt, features, asked.sampling)
        if not asked.stream:
            await exchange.reply(_JSON, [completion.whole(await self._generate(exchange, generate, None))])
            return

        async def send_text(text: str) -> None:
            if not exchange.status:  # only now, so that an earlier failure still gets its own status
                await exchange.start_reply(200, _EVENTS)
                await exchange.send_piece(completion.chunk({"role": "assistant", "content": ""}))
            if text:
                await exchange.send_piece(completion.chunk({"content": text}))

        try:
            found = await self._generate(exchange, generate, send_text)
        except Exception as error:
            if exchange.status and not exchange.has_left:
                await exchange.send_piece(event(openai_refusal(error, encoder.bundle.folder).body), is_last=True)
            raise
        await send_text("")
        usage = completion.usage_chunk(found) if asked.wants_usage else b""
        await exchange.send_piece(completion.chunk({}, found.finish_reason) + usage + DONE, is_last=True)

    def _read(self, exchange: Exchange, body: bytes) -> tuple[Parameters, Conversation, str]:
        asked = read_parameters(read_json(body))
        if asked.model not in (None, self._name):
            message = f"The model {shortened(asked.model)} is not served here. The model is {self._name!r}."
            raise Refusal(404, message, code="model_not_found", param="model")
        conversation = read_messages(asked.messages, exchange.service.encoder.manifest)
        text = exchange.service.encoder.template.render(conversation, variables=asked.chat_template_kwargs)
        return asked, conversation, text

    async def _encode(
        self, exchange: Exchange, conversation: Conversation, text: str
    ) -> tuple[Prompt, list[ImageFeatures]]:
        """What cannot fit the context is refused first, before the tower or the tokenizer has worked on it."""
        encoder, settings, context = exchange.service.encoder, self._settings, self._llm.context
        if context and len(text) > context * _MOST_CHARACTERS_IN_A_TOKEN:
            raise ContextError(f"The prompt has {len(text):,} characters, and the LLM's context is {context} tokens.")
        options = encoder.options(settings.max_tokens, settings.reduction, text, conversation.images > 1)
        work = await exchange.plan(await requests_for(conversation, options, exchange, self._fetcher))
        if context and work.reply_tokens >= context and encoder.text.layout.place != "cross_attention":
            raise ContextError(
                f"The images have {work.reply_tokens} tokens, and the LLM's context is {context}. Send fewer, or set "
                "their detail to low."
            )
        features = await exchange.encode(work, further_bytes=len(text) * _TOKENIZING_BYTES)
        return await asyncio.to_thread(encoder.prompt, text, features), features

    async def _generate(
        self, exchange: Exchange, generate: Generate, send_text: Callable[[str], Awaitable[None]] | None
    ) -> Answer:
        """The LLM never waits for a slow client, and stops at its next token once the client has left."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        texts: asyncio.Queue[str | None] = asyncio.Queue()

        def work() -> Answer:
            with self._running:
                return generate(lambda text: loop.call_soon_threadsafe(texts.put_nowait, text), cancelled.is_set)

        async def follow() -> Answer:
            while (text := await texts.get()) is not None:
                if send_text:
                    await send_text(text)
            return result.result()

        result = loop.run_in_executor(self._worker, work)
        result.add_done_callback(lambda _: texts.put_nowait(None))
        try:
            found = await exchange.while_connected(follow())
        finally:
            cancelled.set()
            result.cancel()
        exchange.generated = found.tokens
        return found
