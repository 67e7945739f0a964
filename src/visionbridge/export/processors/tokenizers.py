"""Writes the tokenizers into a bundle."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from visionbridge.bundle.text import NO_TOKEN, Instruction, Text
from visionbridge.errors import VisionBridgeError
from visionbridge.export.sources.base import Language, Reader

_CHAT_TEMPLATE = "chat_template.jinja"


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int | None:
    """None unless the text is always one token."""
    ids = tokenizer.encode(token * 2, add_special_tokens=False)
    return ids[0] if len(ids) == 2 and ids[0] == ids[1] != tokenizer.unk_token_id else None


def write_language(language: Language, folder: Path) -> Text:
    tokenizer = language.tokenizer
    file, placeholder = _write(tokenizer, folder / "tokenizer.json"), token_id(tokenizer, language.placeholder)
    if placeholder is None and language.layout.place != "front":
        raise VisionBridgeError(f"The placeholder {language.placeholder!r} is not one token of the tokenizer.")
    template = language.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if template is not None:
        (folder / _CHAT_TEMPLATE).write_text(template, "utf-8")
    pads = tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1
    return Text(
        tokenizer=file,
        placeholder=language.placeholder,
        placeholder_id=NO_TOKEN if placeholder is None else placeholder,
        pad_id=next(id for id in pads if id not in (None, placeholder)),
        layout=language.layout,
        chat_template=None if template is None else _CHAT_TEMPLATE,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        marker=None if language.marker == language.placeholder else language.marker,
        embedding_scale=language.embedding_scale,
        end_token=language.end_token,
    )


def write_reader(reader: Reader, folder: Path) -> Instruction:
    return Instruction(_write(reader.tokenizer, folder / "instruction_tokenizer.json"), reader.longest)


def _write(tokenizer: PreTrainedTokenizerBase, path: Path) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise VisionBridgeError(f"A {type(tokenizer).__name__} has no tokenizer.json, which the runtime needs.")
    path.write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    return path.name
