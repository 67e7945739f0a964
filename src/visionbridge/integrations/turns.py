"""The text of an LLM's answer: every token that is content, and none that only ends the turn."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from transformers import TextStreamer

_REPLY = "0123456789"


class AnswerReader:
    def __init__(self, tokenizer: Any, generation_config: Any) -> None:
        stops = generation_config.eos_token_id
        self._tokenizer, self._stops = tokenizer, set() if stops is None else set(np.ravel(stops).tolist())
        # A model may stop at a word or a line break, which is content.
        special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._ends = special & {*self._stops, tokenizer.eos_token_id, *_after_a_reply(tokenizer)}

    def is_whole(self, ids: Sequence[int]) -> bool:
        """False if generation was stopped by a limit on its length."""
        return ids[-1] in self._stops

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([id for id in ids if id not in self._ends]))

    def streamer(self) -> Any:
        """For `generate`. It prints the same text as it comes."""
        return _Streamer(self._tokenizer, self._ends)


def _after_a_reply(tokenizer: Any) -> list[int]:
    """What the chat template closes the assistant's turn with. A fine-tune's config may not list it."""
    if tokenizer.chat_template is None:
        return []
    for content in [{"type": "text", "text": _REPLY}], _REPLY:  # a template takes parts, or only strings
        turns = [{"role": role, "content": content} for role in ("user", "assistant")]
        try:
            text = tokenizer.apply_chat_template(turns, tokenize=False)
        except Exception:  # a template is a program
            continue
        if _REPLY in text:
            return list(tokenizer.encode(text.rpartition(_REPLY)[2], add_special_tokens=False))
    return []


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._ends = ends

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._ends:
            super().put(value)
