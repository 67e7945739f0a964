"""Does the LLM say the same from our rows as from PyTorch's?"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionbridge.bundle.limits import judge
from visionbridge.bundle.manifest import GateResult, Precision
from visionbridge.bundle.text import Layout
from visionbridge.integrations import transformers as integration
from visionbridge.parity.results import Answer
from visionbridge.runtime import Encoder, ImageFeatures, Prompt

_ANSWER_TOKENS = 32


@dataclass
class Tally:
    """Next-token choices, compared along PyTorch's greedy answers."""

    tokens: int = 0
    agreed: int = 0
    kl: float = 0.0
    different_answers: int = 0

    def add(self, ours: Tensor, reference: Tensor) -> bool:
        """Log-probabilities, `[tokens, vocabulary]`. True if every choice is the same."""
        agreed = int((ours.argmax(-1) == reference.argmax(-1)).sum())
        self.tokens += len(reference)
        self.agreed += agreed
        self.kl += max(float((reference.exp() * (reference - ours)).sum()), 0.0)
        self.different_answers += agreed < len(reference)
        return agreed == len(reference)

    def means(self, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}top1_agreement": self.agreed / self.tokens, f"{prefix}kl": self.kl / self.tokens}


@dataclass(frozen=True)
class Question:
    text: str
    answer: np.ndarray
    """The ids of PyTorch's greedy answer."""
    log_probabilities: Tensor


class Examiner:
    """Agreement flatters, since much of any answer follows from the words before it. So two controls are scored
    beside it: the previous image's rows, and this image's rows in a random order."""

    def __init__(self, encoder: Encoder, llm: Any, unrelated: np.ndarray) -> None:
        self._encoder, self._previous = encoder, unrelated
        self._unrelated = unrelated
        self._tokenizer = integration.load_tokenizer(encoder)
        self._llm = llm
        self._wrong_image, self._shuffled = Tally(), Tally()

    def set_exam(self, reference: ImageFeatures, questions: Sequence[str]) -> list[Question]:
        rows = reference.embeddings
        other = self._unrelated if np.array_equal(rows, self._previous) else self._previous
        wrong, shuffled = np.resize(other, rows.shape), np.random.default_rng(0).permutation(rows)
        self._previous = rows
        exam = []
        for text in questions:
            prompt = integration.chat_prompt(self._encoder, text, [reference])
            answer = self._greedy(prompt, reference)
            expected = self._along(prompt, answer, reference)
            for tally, control in (self._wrong_image, wrong), (self._shuffled, shuffled):
                tally.add(self._along(prompt, answer, replace(reference, embeddings=control)), expected)
            exam.append(Question(text, answer, expected))
        return exam

    def sit(self, exam: Sequence[Question], ours: ImageFeatures, tally: Tally) -> list[Answer]:
        answers = []
        for question in exam:
            prompt = integration.chat_prompt(self._encoder, question.text, [ours])
            same = tally.add(self._along(prompt, question.answer, ours), question.log_probabilities)
            ids = question.answer, question.answer if same else self._greedy(prompt, ours)
            answers.append(
                Answer(question.text, *(self._tokenizer.decode(i, skip_special_tokens=True).strip() for i in ids))
            )
        return answers

    def gates(self, tally: Tally, precision: Precision, simulated: bool) -> list[GateResult]:
        controls = judge("image use", self._wrong_image.means("wrong_image_") | self._shuffled.means("shuffled_"))
        if not tally.tokens:  # no image had rows that could be used, which the rows gate reports
            return [controls]
        metrics = tally.means() | {"different_answers": tally.different_answers}
        return [judge(f"{precision} answers", metrics, simulated), controls]

    def _greedy(self, prompt: Prompt, features: ImageFeatures) -> np.ndarray:
        options: dict[str, Any] = {
            "do_sample": False,
            "repetition_penalty": 1.0,
            "pad_token_id": self._encoder.text.pad_id,
        }
        options["suppress_tokens"] = [self._encoder.text.placeholder_id] * (self._encoder.text.placeholder_id >= 0)
        ids = integration.generate(self._llm, self._encoder, prompt, features, max_new_tokens=_ANSWER_TOKENS, **options)
        return integration.new_ids(self._llm, prompt, ids)[0].cpu().numpy()

    @torch.no_grad()
    def _along(self, prompt: Prompt, answer: np.ndarray, features: ImageFeatures) -> Tensor:
        """The log-probabilities at each token of `answer`, given those before it: `[tokens, vocabulary]`."""
        given, side = answer[None, :-1], {}
        if self._llm.config.is_encoder_decoder:
            ids = np.insert(given, 0, self._llm.generation_config.decoder_start_token_id, axis=1)
            side["decoder_input_ids"] = torch.as_tensor(ids, device=self._llm.device)
        else:
            prompt = _continued(prompt, given, self._encoder.text.layout)
        inputs = integration.model_inputs(self._llm, self._encoder, prompt, features)
        if "logits_to_keep" in inspect.signature(self._llm.forward).parameters:
            inputs["logits_to_keep"] = len(answer)
        return self._llm(**inputs, **side, use_cache=False).logits[0, -len(answer) :].double().log_softmax(-1)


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
