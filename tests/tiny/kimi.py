"""Kimi K2.5."""

import torch
import transformers

from tiny.recipe import CELLS, HIDDEN, Recipe, Storage
from visionbridge.bench.random_models import language, randomized, template, tokenizer

VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"patch_size": 4, "pos_emb_height": 7, "pos_emb_width": 7}
DEEPSEEK = {"model_type": "deepseek_v3", "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
DEEPSEEK |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}


def kimi():
    image = "<|media_pad|>"
    vocabulary = tokenizer(image, "<|media_begin|>", "<|media_content|>", "<|media_end|>")
    config = transformers.Kimi_K25Config(
        vision_config=dict(VISION),
        projection_hidden_size=VISION["hidden_size"],
        tie_word_embeddings=False,
        **language(vocabulary, HIDDEN, image, **DEEPSEEK),
    )
    images = transformers.Kimi_K25ImageProcessor(
        patch_size=4, max_patches=4 * CELLS[1], size={"max_height": 64, "max_width": 64}
    )
    marker = f"<|media_begin|>image<|media_content|>{image}<|media_end|>"
    videos = transformers.Kimi_K25VideoProcessor(patch_size=4)
    return randomized(config), transformers.Kimi_K25Processor(images, vocabulary, videos, template(marker))


RECIPES = {"kimi-k2.5": Recipe(kimi, Storage(torch.bfloat16, 2, converted=True))}
