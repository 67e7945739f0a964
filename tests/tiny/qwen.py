"""Qwen2-VL to Qwen3.5."""

import torch

from tiny.recipe import (
    CELLS,
    HIDDEN,
    QWEN,
    QWEN3,
    QWEN_NAMES,
    Recipe,
    Storage,
)
from visionbridge.bench import random_models
from visionbridge.bench.random_models import randomized


def qwen(*arguments, **text):
    """The smaller sizes of each generation tie their head to their table."""
    model, processor = random_models.qwen(*arguments, **text)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    return randomized(model.config), processor


RECIPES = {
    "qwen2-vl": Recipe(
        lambda: qwen(
            "Qwen2VL",
            {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 4, "hidden_size": HIDDEN},
            HIDDEN,
            CELLS,
        ),
        Storage(torch.bfloat16, 2, QWEN_NAMES),
        video=True,
    ),
    "qwen2.5-vl": Recipe(
        lambda: qwen(
            "Qwen2_5_VL",
            {**QWEN, "out_hidden_size": HIDDEN, "window_size": 32, "fullatt_block_indexes": [1]},
            HIDDEN,
            CELLS,
        ),
        Storage(torch.bfloat16, 2, QWEN_NAMES),
        video=True,
    ),
    "qwen3-vl": Recipe(
        lambda: qwen(
            "Qwen3VL", {**QWEN3, "deepstack_visual_indexes": [0, 1]}, HIDDEN, CELLS, num_hidden_layers=3, head_dim=16
        ),
        Storage(torch.bfloat16, 2),
        video=True,
    ),
    "qwen3.5": Recipe(
        lambda: qwen(
            "Qwen3_5",
            QWEN3,
            HIDDEN,
            CELLS,
            num_hidden_layers=2,
            head_dim=16,
            layer_types=["linear_attention", "full_attention"],
            **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
            **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
        ),
        Storage(torch.bfloat16, 2, extra=("mtp.fc.weight",)),
        video=True,
    ),
}
