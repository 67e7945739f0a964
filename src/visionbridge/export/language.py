"""Writes the tokenizer into a bundle, and gates our prompts on the processor's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from visionbridge.bundle.limits import judge
from visionbridge.bundle.manifest import GateResult, Geometry, Text
from visionbridge.errors import VisionBridgeError
from visionbridge.export.subject import Language
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.prompts import Prompter

_TOKENIZER, _CHAT_TEMPLATE = "tokenizer.json", "chat_template.jinja"


def write_language(language: Language, folder: Path) -> Text:
    tokenizer = language.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise VisionBridgeError(f"A {type(tokenizer).__name__} has no tokenizer.json, which the runtime needs.")
    ids = tokenizer.encode(language.placeholder * 2, add_special_tokens=False)
    if len(ids) != 2 or ids[0] != ids[1] or ids[0] == tokenizer.unk_token_id:
        raise VisionBridgeError(f"The placeholder {language.placeholder!r} is not one token of the tokenizer.")
    (folder / _TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    if language.chat_template is not None:
        (folder / _CHAT_TEMPLATE).write_text(language.chat_template, "utf-8")
    return Text(
        tokenizer=_TOKENIZER,
        placeholder=language.placeholder,
        placeholder_id=ids[0],
        pad_id=next(id for id in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1) if id not in (None, ids[0])),
        layout=language.layout,
        chat_template=None if language.chat_template is None else _CHAT_TEMPLATE,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )


def compare_prompts(
    language: Language, prompter: Prompter, geometry: Geometry, rows_per_tile: int, images: Sequence[Image.Image]
) -> GateResult:
    """Whether `prompt` gives the processor's ids, with each image alone and with the first and last together."""
    different = 0
    for shown in [*([image] for image in images), [images[0], images[-1]]]:
        text = "User:" + f"{language.placeholder}\nand " * len(shown) + "what is this?"
        plans = [plan_image(geometry, *image.size) for image in shown]
        features = [ImageFeatures(np.empty((plan.tiles * rows_per_tile, 0)), plan.grid) for plan in plans]
        expected = language.processor(text=[text], images=[shown])["input_ids"][0]
        different += prompter(text, features, "left", True).input_ids[0].tolist() != list(expected)
    return judge("prompt", {"different_prompts": different})
