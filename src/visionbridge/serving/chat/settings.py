"""What the operator chooses for the chat endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

from visionbridge.runtime.requests import ReductionName


@dataclass(frozen=True)
class ChatSettings:
    llm: str
    """A hub id or a folder, for transformers; a GGUF file, for llama.cpp; or the URL of a vLLM server."""
    model_name: str | None = None
    """What clients call the model. By default, the name of the bundle's source."""
    media_hosts: Sequence[str] = ()
    """The hosts from which an image's URL may be fetched."""
    max_tokens: int | None = None
    """For each image, as in `Encoder.encode`."""
    reduction: ReductionName = "resize"
    context: int | None = None
    """A lower limit than the LLM's own on a prompt and its answer."""
    adapter: str | None = None
    trust_remote_code: bool = False

    @property
    def is_url(self) -> bool:
        return self.llm.lower().startswith(("http://", "https://"))
