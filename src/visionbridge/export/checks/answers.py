"""Does the LLM say the same from our embeddings as from PyTorch's?"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from visionbridge.bundle.limits import judge
from visionbridge.bundle.manifest import GateResult, Precision
from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError
from visionbridge.integrations import transformers as integration
from visionbridge.runtime import Bridge, ImageFeatures, Prompt

_TOKENS_AT_ONCE = 64  # in float64, each with a value for every word of the vocabulary
_SHOWN_AFTER_DIFFERENCE = 64
# A long answer, above all one that repeats itself, is easy to predict, and would hide a fault in the mean over all
# tokens. So the KL of the answers' openings is held to the limit too.
_OPENING_TOKENS = 32
LlmLoader = Callable[[Bridge], PreTrainedModel]


def llm_loader(model: Checkpoint | PreTrainedModel, adapter: Checkpoint | None) -> LlmLoader:
    """A function that loads the LLM of a bundle that is still being written, from a `Checkpoint` or a loaded model."""
    if not isinstance(model, Checkpoint):
        if model.training:
            raise VisionBridgeError("Answers cannot be compared while dropout is on. Call the model's eval() first.")
        return lambda _: model
    return partial(
        integration.load_llm,
        # The bundle itself names what came from the hub, with its commit.
        llm=model.location if model.is_folder else None,
        adapter=adapter.location if adapter is not None and adapter.is_folder else None,
        dtype=torch.float32,
        device="cuda" if torch.cuda.is_available() else "cpu",
        trust_remote_code=model.trust_remote_code,
    )


def _divergence(ours: Tensor, reference: Tensor) -> Tensor:
    found, expected = ours.double().log_softmax(-1), reference.double().log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).clamp(min=0)


def _differs(ours: Tensor, reference: Tensor) -> Tensor:
    return ours.argmax(-1) != reference.argmax(-1)


@dataclass
class Tally:
    """Next-token choices, compared along PyTorch's greedy answers."""

    tokens: int = 0
    agreed: int = 0
    kl: float = 0.0
    different_answers: int = 0
    opening_tokens: int = 0
    opening_kl: float = 0.0

    def add(self, ours: Tensor, reference: Tensor) -> bool:
        """Logits, `[tokens, vocabulary]`. True if every choice is the same."""
        agreed = len(reference) - int(_differs(ours, reference).sum())
        self.tokens += len(reference)
        self.agreed += agreed
        kl = torch.cat(list(map(_divergence, ours.split(_TOKENS_AT_ONCE), reference.split(_TOKENS_AT_ONCE))))
        self.kl += float(kl.sum())
        self.opening_tokens += len(kl[:_OPENING_TOKENS])
        self.opening_kl += float(kl[:_OPENING_TOKENS].sum())
        self.different_answers += agreed < len(reference)
        return agreed == len(reference)

    def means(self, prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}top1_agreement": self.agreed / self.tokens,
            f"{prefix}kl": self.kl / self.tokens,
            f"{prefix}opening_kl": self.opening_kl / self.opening_tokens,
        }


@dataclass(frozen=True)
class ReferenceAnswer:
    question: str
    ids: list[int]
    """The ids of PyTorch's greedy answer."""
    logits: Tensor


class AnswerScorer:
    """Compares the LLM's answers from our embeddings with its answers from PyTorch's.

    Agreement is high even for wrong embeddings, since much of any answer follows from the words before it. So two
    controls are scored too: the previous image's embeddings, and this image's in a random order.
    """

    def __init__(self, bridge: Bridge, llm: PreTrainedModel, unrelated: np.ndarray, max_new_tokens: int) -> None:
        self._bridge, self._llm, self._max_new_tokens = bridge, llm, max_new_tokens
        self._previous = self._unrelated = unrelated
        self._reader = integration.answer_reader(llm, bridge)
        self._wrong_image, self._shuffled = Tally(), Tally()
        self.cut_answers = 0
        """How many of PyTorch's answers had not ended at the limit."""

    def reference_answers(self, reference: ImageFeatures, questions: Sequence[str]) -> list[ReferenceAnswer]:
        """Answer each question from PyTorch's embeddings of one image, and score the two controls on it."""
        embeddings = reference.embeddings
        other = self._unrelated if np.array_equal(embeddings, self._previous) else self._previous
        wrong, shuffled = np.resize(other, embeddings.shape), np.random.default_rng(0).permutation(embeddings)
        self._previous = embeddings
        answers = []
        for text in questions:
            answer = self._greedy(text, reference, self._max_new_tokens)
            self.cut_answers += not self._reader.is_whole(answer)
            expected = self._logits_along(text, answer, reference)
            for tally, control in (self._wrong_image, wrong), (self._shuffled, shuffled):
                tally.add(self._logits_along(text, answer, replace(reference, embeddings=control)), expected)
            answers.append(ReferenceAnswer(text, answer, expected))
        return answers

    def score(self, reference: ReferenceAnswer, ours: ImageFeatures, tally: Tally) -> int | None:
        """The index of the first token of PyTorch's answer that these embeddings do not give, if there is one."""
        logits = self._logits_along(reference.question, reference.ids, ours)
        return None if tally.add(logits, reference.logits) else int(_differs(logits, reference.logits).nonzero()[0])

    def score_with_texts(self, reference: ReferenceAnswer, ours: ImageFeatures, tally: Tally) -> tuple[str, str]:
        """As `score`, but gives PyTorch's answer and ours.

        Ours is only for display, so it is cut soon after the first token that differs.
        """
        expected = self._reader.text(reference.ids).strip()
        if (first_difference := self.score(reference, ours, tally)) is None:
            return expected, expected
        own = self._greedy(
            reference.question, ours, min(first_difference + _SHOWN_AFTER_DIFFERENCE, self._max_new_tokens)
        )
        return expected, self._reader.text(own).strip() + " ..." * (not self._reader.is_whole(own))

    def answer_gates(self, tally: Tally, precision: Precision, simulated: bool) -> list[GateResult]:
        # With no tokens, no image had embeddings that could be used, which their own gate reports.
        if not tally.tokens:
            return []
        counts = {"different_answers": tally.different_answers, "tokens": tally.tokens}
        metrics = tally.means() | counts | {"cut_answers": self.cut_answers}
        return [judge(f"{precision} answers", metrics, simulated)]

    def gates(self, tally: Tally, precision: Precision, simulated: bool) -> list[GateResult]:
        """That on the answers, and that on the two controls."""
        gates = self.answer_gates(tally, precision, simulated)
        if self._wrong_image.tokens:
            gates.append(
                judge("image use", self._wrong_image.means("wrong_image_") | self._shuffled.means("shuffled_"))
            )
        return gates

    def _greedy(self, question: str, features: ImageFeatures, longest: int) -> list[int]:
        prompt = integration.chat_prompt(self._bridge, question, [features])
        slots = sorted({slot for slot in self._bridge.text.placeholder_ids if slot >= 0})
        options: dict[str, Any] = {"repetition_penalty": 1.0, "suppress_tokens": slots}
        return integration.greedy_answer(self._llm, self._bridge, prompt, features, longest, **options)

    @torch.no_grad()
    def _logits_along(self, question: str, answer: list[int], features: ImageFeatures) -> Tensor:
        """The logits at each token of `answer`, given those before it: `[tokens, vocabulary]`."""
        prompt, llm = integration.chat_prompt(self._bridge, question, [features]), integration.language_model(self._llm)
        given, side = np.array([answer[:-1]], np.int64), {}
        if llm.config.is_encoder_decoder:
            ids = np.insert(given, 0, llm.generation_config.decoder_start_token_id, axis=1)
            side["decoder_input_ids"] = torch.as_tensor(ids, device=llm.device)
        else:
            prompt = _continued(prompt, given, self._bridge.text.layout)
        inputs = integration.model_inputs(llm, self._bridge, prompt, features)
        if "logits_to_keep" in inspect.signature(llm.forward).parameters:
            inputs["logits_to_keep"] = len(answer)
        return llm(**inputs, **side, use_cache=False).logits[0, -len(answer) :].cpu().clone()


def _continued(prompt: Prompt, ids: np.ndarray, layout: Layout) -> Prompt:
    """One prompt and then generated ids, `[1, length]`, as generation would see them."""
    count, types, seen = ids.shape[1], prompt.token_type_ids, prompt.image_attention_mask
    positions = prompt.position_ids[..., -1:] + np.arange(1, count + 1)
    return Prompt(
        np.hstack([prompt.input_ids, ids]),
        np.hstack([prompt.attention_mask, np.ones_like(ids)]),
        np.concatenate([prompt.position_ids, positions], axis=-1),
        None if types is None else np.hstack([types, np.full_like(ids, layout.attention == "prompt")]),
        None if seen is None else np.hstack([seen, seen[:, -1:].repeat(count, 1)]),
    )
