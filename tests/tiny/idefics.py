"""Idefics to SmolVLM."""

import torch
import transformers as hf

from tiny.recipe import (
    ENCODER,
    HIDDEN,
    Recipe,
    Storage,
)
from visionbridge.bench import random_models
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer


def idefics2():
    words = tokenizer()
    perceiver = {"resampler_n_latents": 5, "resampler_depth": 2, "resampler_n_heads": 4, "resampler_head_dim": 16}
    config = hf.Idefics2Config(
        vision_config={**ENCODER, "image_size": 60, "patch_size": 6},
        perceiver_config={**perceiver, "num_key_value_heads": 2, "hidden_size": HIDDEN},
        **language(words, HIDDEN, model_type="mistral"),
    )
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 20, "longest_edge": 60}, do_image_splitting=True)
    return randomized(config), hf.Idefics2Processor(images, words, 5, template())


def idefics():
    words = tokenizer("<fake_token_around_image>", "<image>")
    perceiver = {"resampler_n_latents": 5, "resampler_depth": 2, "resampler_n_heads": 2, "resampler_head_dim": 16}
    config = hf.IdeficsConfig(
        **text_config(words, HIDDEN, num_hidden_layers=2, vocab_size=len(words) - 2),
        additional_vocab_size=2,
        vision_config={**ENCODER, "embed_dim": 32},
        perceiver_config={**perceiver, "use_resampler": True, "qk_layer_norms_perceiver": True},
        use_resampler=True,
    )
    model = randomized(config)
    for layer in model.model.gated_cross_attn_layers:
        torch.nn.init.ones_(layer.alpha_cross_attn)
    return model, hf.IdeficsProcessor(hf.IdeficsImageProcessor(image_size=32), words, image_size=32)


RECIPES = {
    "idefics3": Recipe(
        lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=96), Storage(torch.bfloat16)
    ),
    "smolvlm": Recipe(
        lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=80, family="SmolVLM"),
        Storage(torch.float32),
        video=True,
    ),
    "idefics2": Recipe(idefics2, Storage(torch.float32, 7)),
    "idefics": Recipe(idefics, Storage(torch.bfloat16, 2)),
}
