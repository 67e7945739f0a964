"""What a request will take, from its images' headers, and the parts in which it is encoded."""

from collections.abc import Sequence
from dataclasses import dataclass

from visionbridge.runtime.video_requests import Request

# The tower's output, the request's own copy of it, and what postprocessing makes in between.
_COPIES_WHILE_ENCODING = 2


@dataclass(frozen=True)
class Part:
    """Consecutive images of one request, which go into one call of the encoder."""

    requests: list[Request]
    tokens: int
    memory: int
    """What they take while they are being encoded."""


@dataclass(frozen=True)
class Work:
    parts: list[Part]
    reply_tokens: int = 0
    reply_bytes: int = 0

    @property
    def memory(self) -> int:
        """A request has one part in the encoder at a time, and keeps every image's embeddings for its reply."""
        return self.reply_bytes + max(part.memory for part in self.parts) if self.parts else 0


def plan_work(requests: Sequence[Request], part_tokens: int, part_memory: int) -> Work:
    """A part is within both limits, or is one image. Raises for an image whose header is bad."""
    if not requests:
        return Work([])
    manifest, parts, reply_tokens = requests[0].manifest, list[Part](), 0
    token_bytes = 4 * manifest.hidden_size * (1 + manifest.deepstack)
    for request in requests:
        tokens = request.tokens()
        reply_tokens += min(tokens, request.options.max_tokens or tokens)
        part = Part(
            [request], tokens, request.preparing_bytes() + _COPIES_WHILE_ENCODING * request.tower_tokens() * token_bytes
        )
        if parts and parts[-1].tokens + tokens <= part_tokens and parts[-1].memory + part.memory <= part_memory:
            last = parts.pop()
            part = Part([*last.requests, request], last.tokens + tokens, last.memory + part.memory)
        parts.append(part)
    return Work(parts, reply_tokens, reply_tokens * token_bytes)
