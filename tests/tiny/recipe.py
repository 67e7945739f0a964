"""What describes a tiny model, and the sizes that the recipes share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from visionbridge.bench import random_models

HIDDEN = 48
ENCODER = random_models.encoder_config(width=32, layers=3, heads=2, image=32, patch=8)
SQUARE = {"height": 32, "width": 32}
SIGLIP = {**ENCODER, "model_type": "siglip_vision_model", "vision_use_head": False}
QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
QWEN3 = {**QWEN, "out_hidden_size": HIDDEN, "num_position_embeddings": 49}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96], [96, 96], [64, 128]]
CELLS = 4, 150

# From today's names to those that transformers saved before 4.52, which most checkpoints still have.
LLAVA_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.": "",
}
CLIP_NAMES = LLAVA_NAMES | {r"^vision_tower\.": "vision_tower.vision_model."}
QWEN_NAMES = {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."}


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    shards: int = 1
    names: dict = field(default_factory=dict)
    extra: tuple = ()
    """Tensors that transformers has no place for."""
    converted: bool = False
    """Its tensors are fused or permuted too, so they are taken as `save_pretrained` converts them back."""
    config: Callable | None = None
    """From the contents of the tiny model's config.json to the form that the real checkpoint's has."""


@dataclass(frozen=True)
class Recipe:
    build: Callable
    """Gives the model and its processor."""
    storage: Storage
    """How the real checkpoint is stored."""
    video: bool = False
    lacks: tuple[str, ...] = ()
    """`generation` or `blocks`. A test of `family` that is marked as needing one of these is not collected for it.
    Or `fp8`, which export is right to refuse for this model, and which is then not asked for."""


@dataclass(frozen=True)
class Calls:
    """Stand in for the functions of `own.py`, for a model type that transformers calls in another way."""

    inputs: Callable | None = None
    """As `own_inputs`."""
    rows: Callable | None = None
    """As `reference_rows`."""
