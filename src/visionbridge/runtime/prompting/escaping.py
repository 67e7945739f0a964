"""Keeps a user's text from being read as the tokens that end a turn or stand for an image.

A mark is put inside each such token, so that the tokenizer does not find it, and is dropped as the text is tokenized.
So it passes through a chat template, and the ids are those of the text as the user wrote it.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from visionbridge.bundle.text import Text

MARK = "\ufdd0"
"""A code point that Unicode sets aside for a program's own use."""
_ROLES = "system", "user", "assistant", "tool"


class Escaper:
    """Other added tokens, such as those of grounding boxes, are left to work as they do in transformers."""

    def __init__(self, how: Text, added: Iterable[str], template: str | None) -> None:
        tokens = dict.fromkeys([*_markers(how), *added])
        self._controls = [token for token in tokens if _is_control(token, how, template or "")]

    def __call__(self, text: str) -> str:
        text = unescape(text)
        for token in self._controls:
            text = text.replace(token, token[0] + MARK + token[1:])
        return text


def unescape(text: str) -> str:
    return text.replace(MARK, "")


def _markers(how: Text) -> tuple[str, ...]:
    return how.placeholder, how.image_marker, *((how.video.placeholder, how.video.marker) if how.video else ())


def _is_control(token: str, how: Text, template: str) -> bool:
    """Whether the chat template or the image layout writes it."""
    if token in _markers(how):
        return True
    if len(token) < 2 or token.strip().isalnum() or token.isspace():  # some tokenizers add words and line breaks
        return False
    named = (value for name, value in how.special_tokens.items() if name in f"bos_token eos_token pad_token {template}")
    layout = "\0".join(part for part in msgspec.structs.astuple(how.layout) if isinstance(part, str))
    numbered = re.sub(r"\d+", "0", token) in re.sub(r"\{(row|column)\}", "0", layout)
    # A template may put a role's token together from its name.
    return token in template or token in layout or numbered or token in named or token.strip("<|>[]") in _ROLES


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Tokenizer(msgspec.Struct):
    added_tokens: list[AddedToken] = []


def added_tokens(tokenizer_json: bytes) -> list[AddedToken]:
    return msgspec.json.decode(tokenizer_json, type=_Tokenizer).added_tokens


def dropping_marks(tokenizer_json: bytes) -> tuple[str, str]:
    """Two tokenizers that drop the marks once they have looked for added tokens.

    The first gives the text's usual ids, but some tokenizers can still make a special token of it. The second cuts the
    text at each mark, and so never can.
    """
    settings, mark = json.loads(tokenizer_json), {"String": MARK}

    def starting(stage: str, step: dict[str, Any]) -> str:
        steps = [step, *filter(None, [settings[stage]])]
        return json.dumps(settings | {stage: {"type": "Sequence", f"{stage.replace('_', '')}s": steps}})

    return (
        starting("normalizer", {"type": "Replace", "pattern": mark, "content": ""}),
        starting("pre_tokenizer", {"type": "Split", "pattern": mark, "behavior": "Removed", "invert": False}),
    )
