"""One way to get an answer from any LLM that runs in this process. The LLM gives logits, and the rest is done here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from visionbridge.bundle.folder import PathLike
from visionbridge.environment import require
from visionbridge.errors import BackendError, VisionBridgeError
from visionbridge.progress import log
from visionbridge.runtime import Bridge, ImageFeatures, Prompt

Chooser = Callable[[np.ndarray], int | None]
"""From the next token's logits to that token, or to None when the answer has ended."""


class LanguageModel(Protocol):
    """One thread at a time may use it."""

    context: int | None
    """The most tokens in a prompt and its answer together, if that is known."""
    stop_ids: Sequence[int]
    vocabulary: int

    def generate(self, prompt: Prompt, features: Sequence[ImageFeatures], choose: Chooser) -> None:
        """Read one prompt, and then each token that `choose` gives, until it gives None."""


@dataclass(frozen=True)
class Sampling:
    """OpenAI's parameters, with its meanings. The default is greedy."""

    max_tokens: int | None = None
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()


class Answer(NamedTuple):
    text: str
    tokens: int
    finish_reason: Literal["stop", "length", "cancelled"]


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._how, self._counts = sampling, Counter[int]()
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def __call__(self, logits: np.ndarray) -> int:
        how, logits = self._how, logits.astype(np.float64)
        if not np.isfinite(logits.max()):
            raise BackendError("The LLM gave NaN or infinity. Run it in bfloat16 or float32.")
        logits[list(how.logit_bias)] += list(how.logit_bias.values())
        if how.presence_penalty or how.frequency_penalty:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= how.presence_penalty + how.frequency_penalty * counts
        token = self._draw(logits) if how.temperature else int(logits.argmax())
        self._counts[token] += 1
        return token

    def _draw(self, logits: np.ndarray) -> int:
        how = self._how
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / how.temperature)
        if 0 < how.top_k < len(weights):
            weights[weights < np.partition(weights, -how.top_k)[-how.top_k]] = 0
        if how.top_p < 1:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            weights[weights < descending[np.searchsorted(totals, how.top_p * totals[-1])]] = 0
        weights[weights < how.min_p] = 0  # the likeliest token's weight is 1
        return int(self._random.choice(len(weights), p=weights / weights.sum()))


def answer(
    llm: LanguageModel,
    bridge: Bridge,
    prompt: Prompt,
    features: Sequence[ImageFeatures],
    sampling: Sampling,
    on_text: Callable[[str], object] = lambda text: None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Answer:
    """Generate until the turn ends, a stop string comes, or `max_tokens` or the context is used up."""
    bridge.check_context(prompt, features, llm.context)
    if any(not 0 <= token < llm.vocabulary for token in sampling.logit_bias):
        raise VisionBridgeError(f"The tokens in logit_bias must be from 0 to {llm.vocabulary - 1}.")
    limits = sampling.max_tokens, llm.context and llm.context - prompt.input_ids.shape[1]
    most = min((limit for limit in limits if limit), default=None)
    reader, sample = bridge.answer_reader(llm.stop_ids), Sampler(sampling)
    stream, tokens, pieces = reader.stream(sampling.stop), list[int](), list[str]()

    def choose(logits: np.ndarray) -> int | None:
        if is_cancelled():
            return None
        tokens.append(token := sample(logits))
        is_last = token in reader.stops or len(tokens) == most
        if text := stream.add(token, is_last):
            pieces.append(text)
            on_text(text)
        return None if is_last or stream.has_stopped else token

    if not is_cancelled():
        llm.generate(prompt, features, choose)
    has_ended = stream.has_stopped or (bool(tokens) and reader.is_whole(tokens))
    return Answer("".join(pieces), len(tokens), "stop" if has_ended else "cancelled" if is_cancelled() else "length")


def greedy_text(
    llm: LanguageModel, bridge: Bridge, prompt: Prompt, features: Sequence[ImageFeatures], most: int, stream: bool
) -> str:
    """For `chat`. With `stream`, the answer is printed as it is generated."""
    show = partial(print, end="", flush=True) if stream else lambda *_: None
    found = answer(llm, bridge, prompt, features, Sampling(most), show)
    show("\n")
    if found.finish_reason == "length":
        log.warning("The answer was cut at %d tokens, by --max-new-tokens or the LLM's context.", found.tokens)
    return found.text


def load_language_model(
    bridge: Bridge,
    llm: PathLike | None,
    context: int | None = None,
    adapter: PathLike | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel:
    """A GGUF file in llama.cpp. Or else a hub id, a folder or the bundle's source, in transformers."""
    if llm is not None and str(llm).lower().endswith(".gguf"):
        from visionbridge.integrations.llama_cpp import LlamaCppModel

        if adapter is not None:
            raise VisionBridgeError("An adapter cannot be merged into a GGUF file. Merge it before converting.")
        return LlamaCppModel(bridge, llm, context)
    require("A language model in transformers", "export")
    from visionbridge.integrations.transformers import TransformersModel, load_llm

    model = load_llm(bridge, llm, trust_remote_code=trust_remote_code, adapter=adapter)
    return TransformersModel(model, bridge, context)
