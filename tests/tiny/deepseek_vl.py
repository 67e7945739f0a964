"""DeepSeek-VL."""

import torch
import transformers as hf

from tiny.recipe import HIDDEN, SIGLIP, SQUARE, Recipe, Storage
from visionbridge.bench.random_models import language, randomized, template, tokenizer


def deepseek_vl():
    words = tokenizer("<image_placeholder>", image_token="<image_placeholder>")
    config = hf.DeepseekVLConfig(vision_config=SIGLIP, **language(words, HIDDEN, words.image_token))
    images = hf.DeepseekVLImageProcessor(size=SQUARE, min_size=3, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return randomized(config), hf.DeepseekVLProcessor(images, words, template(words.image_token), 16)


_NAMES = {r"^model\.vision_model\.": "model.vision_model.vision_model."}
RECIPES = {"deepseek-vl": Recipe(deepseek_vl, Storage(torch.float16, 1, _NAMES))}
