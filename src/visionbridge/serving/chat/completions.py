"""OpenAI's objects: a completion, its chunks as server-sent events, and an error."""

import time
import uuid
from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import Response

from visionbridge.errors import ContextError
from visionbridge.integrations.generation import Answer
from visionbridge.serving.replies import refusal
from visionbridge.serving.requests import Refusal

DONE = b"data: [DONE]\n\n"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion:
    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens

    def whole(self, answer: Answer) -> bytes:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": answer.finish_reason}
        fields = {"object": "chat.completion", "choices": [choice], "usage": self._usage(answer)}
        return msgspec.json.encode(self._header | fields)

    def chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

    def usage_chunk(self, answer: Answer) -> bytes:
        return self._chunk(choices=[], usage=self._usage(answer))

    def _chunk(self, **fields: Any) -> bytes:
        return event(msgspec.json.encode({**self._header, "object": "chat.completion.chunk", **fields}))

    def _usage(self, answer: Answer) -> dict[str, int]:
        total = self._prompt_tokens + answer.tokens
        return {"prompt_tokens": self._prompt_tokens, "completion_tokens": answer.tokens, "total_tokens": total}


def event(data: bytes | memoryview) -> bytes:
    return b"data: %b\n\n" % bytes(data)


def openai_refusal(error: Exception, bundle: Path) -> Response:
    def body(status: int, message: str) -> dict[str, Any]:
        code, param = (error.code, error.param) if isinstance(error, Refusal) else (None, None)
        if isinstance(error, ContextError):
            code, param = "context_length_exceeded", "messages"
        kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": param, "code": code}}

    return refusal(error, bundle, body)
