"""The loss of captions, given their images, in the very prompt that `chat` will use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.align.captions import Caption
from visionbridge.checkpoints.partial_loading import context_of
from visionbridge.errors import VisionBridgeError
from visionbridge.export.processors.tokenizers import write_language
from visionbridge.export.projectors import Projector
from visionbridge.export.sources.base import Language
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.prompting.messages import one_turn, read_messages
from visionbridge.runtime.prompting.prompts import Prompter
from visionbridge.runtime.prompting.templates import ChatTemplate

_IGNORED = -100


class Scaled(nn.Module):
    """A projector whose input is standardised, and whose output is scaled to the size of the LLM's embeddings.

    Some of an encoder's channels are a hundred times as large as the rest, and an LLM's embeddings are small; Adam does
    badly with either.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, projector: Projector, features: Tensor, size: float) -> None:
        super().__init__()
        self.projector, self.size = projector, size
        tokens = features.flatten(0, 1)
        mean, spread = tokens.mean(0), tokens.std(0).clamp(min=tokens.std(0).median().item() / 4 + 1e-6)
        plain = projector.queries is None  # a projector with queries begins with a norm
        self.register_buffer("mean", mean * plain)
        self.register_buffer("spread", spread if plain else torch.ones_like(spread))

    def forward(self, features: Tensor) -> Tensor:
        return self.projector((features - self.mean) / self.spread) * self.size

    @torch.no_grad()
    def folded(self) -> Projector:
        """Fold the standardisation and the scale into the projector's weights, and return it."""
        layers: list[Any] = [
            layer for layer in self.projector.modules() if getattr(layer, "weight", self.mean).ndim == 2
        ]
        if self.projector.queries is None:
            layers[0].weight /= self.spread
            layers[0].bias -= layers[0].weight @ self.mean
        layers[-1].weight *= self.size
        layers[-1].bias *= self.size
        return self.projector


class Objective:
    def __init__(self, llm: PreTrainedModel, language: Language, scratch: Path) -> None:
        self._llm, self._tokenizer, self._text = llm, language.tokenizer, write_language(language, scratch)
        self._prompter = Prompter(self._text, (scratch / self._text.tokenizer).read_bytes())
        source = self._text.chat_template and (scratch / self._text.chat_template).read_text("utf-8")
        self._template = ChatTemplate(source, self._text, list(self._tokenizer.get_added_vocab()), knows_images=False)

    def __call__(self, embeddings: Tensor, captions: Sequence[Caption]) -> tuple[Tensor, int]:
        """The summed loss of the answers' tokens, and their number. `embeddings` is `[batch, tokens, hidden]`."""
        pairs = [self._ids(caption, embeddings.shape[1]) for caption in captions]
        length, longest = max(len(a) + len(b) for a, b in pairs), max(len(answer) for _, answer in pairs)
        ids, mask = (torch.zeros(len(pairs), length, dtype=torch.long) for _ in range(2))
        labels = torch.full((len(pairs), longest), _IGNORED)
        # Padded on the left, so that only the last few positions need logits.
        for row, (asked, answer) in enumerate(pairs):
            start = length - len(asked) - len(answer)
            ids[row, start:], mask[row, start:] = torch.tensor(asked + answer), 1
            labels[row, -len(answer) :] = torch.tensor(answer)
        slots = (ids == self._text.placeholder_id) & mask.bool()
        ids, mask, labels, slots = (x.to(embeddings.device) for x in (ids[:, :-1], mask[:, :-1], labels, slots[:, :-1]))
        text = self._llm.get_input_embeddings()(ids.masked_fill(slots, 0))
        logits = self._llm(
            inputs_embeds=text.masked_scatter(slots[..., None], embeddings.to(text.dtype)),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1) * mask,
            logits_to_keep=longest,
            use_cache=False,
        ).logits[:, -longest:]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return loss, int((labels != _IGNORED).sum())

    def _ids(self, caption: Caption, tokens: int) -> tuple[list[int], list[int]]:
        text = self._template.render(read_messages(one_turn(caption.question, [None])))
        asked = self._prompter(text, [ImageFeatures(np.empty((tokens, 0)))], "left", None).input_ids[0].tolist()
        answer = self._tokenizer(caption.answer, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        answer += [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        if self._text.placeholder_id in answer:
            raise VisionBridgeError(f"The caption of {caption.image} holds {self._text.placeholder}.")
        if (context := context_of(self._llm.config)) and len(asked) + len(answer) > context:
            raise VisionBridgeError(
                f"With its image, the caption of {caption.image} has {len(asked) + len(answer)} tokens, and the LLM's "
                f"context is {context}."
            )
        return asked, answer
