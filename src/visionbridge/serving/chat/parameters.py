"""The parameters of a chat completion that an LLM in this process honours. Any other is refused, never ignored."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from visionbridge.errors import shortened
from visionbridge.integrations.generation import Sampling
from visionbridge.serving.requests import Refusal

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]
_ASK_FOR_NOTHING: dict[str, list[object]] = {
    "n": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "service_tier": ["auto", "default"],
}
"""Clients send these by default. With these values there is nothing to honour."""


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Parameters(Struct, kw_only=True):
    model: str | None = None
    messages: Any
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: Share = 1
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Share = 0
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    chat_template_kwargs: dict[str, Any] = {}
    # These only label a request.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
        )


def read_json(body: bytes) -> dict[str, Any]:
    """Without the parameters that are null, which means that they are not set."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"The body must be a JSON object: {error}.") from error
    return {name: value for name, value in fields.items() if value is not None}


def read_parameters(fields: dict[str, Any]) -> Parameters:
    for name, value in fields.items():
        if name not in Parameters.__struct_fields__ and value not in _ASK_FOR_NOTHING.get(name, []):
            raise unsupported(name, " With --llm URL, vLLM may support it.")
    try:
        return msgspec.convert(fields, Parameters, str_keys=True)
    except msgspec.ValidationError as error:
        name = str(error).partition("`$.")[2].split("`")[0].split("[")[0].split(".")[0]
        raise Refusal(400, f"{error}.", param=name or None) from error


def unsupported(name: str, hint: str = "") -> Refusal:
    message = f"This server cannot honour the parameter {shortened(name)}, or this value of it.{hint}"
    return Refusal(400, message, code="unsupported_parameter", param=name[:60])
