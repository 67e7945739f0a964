"""Builds, from a SentencePiece model, the tokenizer that gives the ids of transformers 4's slow tokenizers.

Those are what LLaVA's and InternVL's code uses. Today's conversion puts the space that starts a word elsewhere, and
cannot read InternLM2's model at all.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.environment import install_line
from visionbridge.errors import UnavailableError, VisionBridgeError

_SPACE = "▁"
_USUAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": None}
_SAMPLE = "What's in  this image?\n\n    Answer in 12,345 words: déjà vu, 图片里有什么 🦙."


def load_tokenizer(folder: Checkpoint, cut_at: str | None = None, **named: str) -> PreTrainedTokenizerFast:
    """`cut_at` becomes a token, and the text on each side of it is tokenized as if it stood alone.

    `named` are further special tokens, by the names that a processor knows them by.
    """
    model, library = _read_model(folder)
    settings, pieces = _settings(folder), [one.piece for one in model.pieces]
    if settings.get("add_eos_token"):
        raise _unsupported(folder, "ends each text with a token (add_eos_token)")
    special = {name: _content(settings.get(name, usual)) for name, usual in _USUAL_TOKENS.items()}
    added = _added_tokens(folder, settings, pieces, list(filter(None, [*special.values(), *named.values(), cut_at])))
    contents = {id: token["content"] for id, token in added.items()}
    vocabulary = _vocabulary(pieces, contents)
    kept = [one for one in model.pieces if one.piece in vocabulary]
    symbols = {one.piece for one in kept if one.type == one.USER_DEFINED} - set(contents.values())

    # With `legacy`, SentencePiece is given each stretch between added tokens, and may put a space before it. Without,
    # a space goes before the whole text, unless that starts with an added token.
    legacy = settings.get("legacy") is not False
    spaced = model.normalizer_spec.add_dummy_prefix if legacy else settings.get("add_prefix_space") is not False
    unspaced = [] if legacy else [content for content in contents.values() if content != cut_at]
    if spaced and symbols:
        raise _unsupported(folder, "has symbols of its own and puts a space before the text")

    merges = _merges({one.piece: one.score for one in kept if one.type == one.NORMAL})
    unknown = {"unk_token": special["unk_token"], "fuse_unk": True, "byte_fallback": model.trainer_spec.byte_fallback}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **unknown))
    _mark_spaces(tokenizer, spaced, unspaced)
    # A `normalized` token is looked for after the space has been put in, and so is not followed by another.
    tokenizer.add_tokens([AddedToken(**token, normalized=token["content"] in unspaced) for token in added.values()])
    tokenizer.add_tokens([AddedToken(symbol, normalized=True) for symbol in sorted(symbols)])
    first = [special["bos_token"]] * bool(settings.get("add_bos_token", True))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*first, "$A"], special_tokens=[(token, vocabulary[token]) for token in first]
    )

    model.normalizer_spec.add_dummy_prefix = spaced
    expected = library.SentencePieceProcessor(model_proto=model.SerializeToString()).encode(_SAMPLE)
    if tokenizer.encode(_SAMPLE, add_special_tokens=False).ids != expected:
        raise _unsupported(folder, "gives other ids than SentencePiece once it is converted")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=named, **special)


def _mark_spaces(tokenizer: Tokenizer, spaced: bool, unspaced: list[str]) -> None:
    """If `spaced`, a space goes before each text that does not start with one of the `unspaced` tokens."""
    steps: list[Any] = [normalizers.Prepend(_SPACE)] * spaced + [normalizers.Replace(" ", _SPACE)]
    if spaced and unspaced:
        steps.append(normalizers.Replace(Regex(rf"\A{_SPACE}(?={'|'.join(map(re.escape, unspaced))})"), ""))
    tokenizer.normalizer = normalizers.Sequence(steps)
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *[decoders.Strip(" ", 1)] * spaced]
    tokenizer.decoder = decoders.Sequence(undo)


def _unsupported(folder: Checkpoint, cause: str) -> VisionBridgeError:
    return VisionBridgeError(
        f"The tokenizer of {folder.location} {cause}, which is not supported. Use the checkpoint's conversion to "
        "transformers."
    )


def _read_model(folder: Checkpoint) -> tuple[Any, Any]:
    """The model's protocol buffer, and the library."""
    try:
        import sentencepiece
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError as error:
        raise UnavailableError(f"This tokenizer needs sentencepiece. Run: {install_line('export')}") from error

    if (path := folder.file("tokenizer.model")) is None:
        raise VisionBridgeError(
            f"{folder.location} has no tokenizer.model. Copy the tokenizer of the model it was tuned from into it."
        )
    with folder.reading("tokenizer.model"):
        model = ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise _unsupported(folder, "is not a BPE model")
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        raise _unsupported(folder, "normalises its text")
    return model, sentencepiece


def _settings(folder: Checkpoint) -> dict[str, Any]:
    """transformers reads the older file of special tokens only if the newer one does not list the added tokens."""
    settings = folder.read_json("tokenizer_config.json")
    return settings if "added_tokens_decoder" in settings else settings | folder.read_json("special_tokens_map.json")


def _content(token: str | Mapping[str, Any] | None) -> Any:
    return token["content"] if isinstance(token, Mapping) else token


def _added_tokens(
    folder: Checkpoint, settings: Mapping[str, Any], pieces: list[str], special: list[Any]
) -> dict[int, dict[str, Any]]:
    """`AddedToken`'s arguments, by id. A special token that is not listed is a piece, or else gets the next id."""
    older = {id: {"content": content} for content, id in folder.read_json("added_tokens.json").items()}
    listed = {int(id): token for id, token in settings.get("added_tokens_decoder", older).items()}
    described = [settings.get(name) for name in _USUAL_TOKENS] + list(settings.get("additional_special_tokens") or ())
    special = [*special, *map(_content, filter(None, described))]
    for content in special:
        if content not in map(_content, listed.values()):
            id = pieces.index(content) if content in pieces else max([len(pieces) - 1, *listed]) + 1
            own = (token for token in described if isinstance(token, Mapping) and token["content"] == content)
            listed[id] = next(own, {"content": content})
    return {
        id: {"content": token["content"], "special": token.get("special", False) or token["content"] in special}
        | {name: token.get(name, False) for name in ("lstrip", "rstrip", "single_word")}
        for id, token in sorted(listed.items())
    }


def _vocabulary(pieces: list[str], added: Mapping[int, str]) -> dict[str, int]:
    """An added token may take the id of an unused piece, as InternLM2's do, or give a piece a new id."""
    names = set(added.values())
    kept = {id: piece for id, piece in enumerate(pieces) if piece not in names} | dict(added)
    return {kept.get(id, f"<unused {id}>"): id for id in range(max(kept) + 1)}


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose join has the best score."""
    splits = ((piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece)))
    pairs = [(left, right) for left, right in splits if left in scores and right in scores]
    return sorted(pairs, key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
