"""LLaVA's line, Pixtral and InternVL."""

import torch
import transformers as hf

from tiny.recipe import (
    CLIP_NAMES,
    ENCODER,
    HIDDEN,
    LLAVA_NAMES,
    PINPOINTS,
    SIGLIP,
    SQUARE,
    Recipe,
    Storage,
)
from visionbridge.bench import random_models
from visionbridge.bench.random_models import language, randomized, template, tokenizer


def pixtral(merge):
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    vision = {**ENCODER, "model_type": "pixtral", "image_size": 96, "patch_size": 4, "head_dim": 16}
    common = {"vision_config": vision, **language(words, HIDDEN, "[IMG]", model_type="mistral")}
    common["image_token_index"] = common.pop("image_token_id")
    if merge > 1:
        config = hf.Mistral3Config(spatial_merge_size=merge, **common)
    else:
        config = hf.LlavaConfig(vision_feature_layer=-2, vision_feature_select_strategy="full", **common)
    images = hf.PixtralImageProcessor(size={"longest_edge": 48 * merge}, patch_size=4)
    return randomized(config), hf.PixtralProcessor(images, words, 4, merge, template("[IMG]"))


def llava_next():
    words = tokenizer()
    vision = {**ENCODER, "model_type": "clip_vision_model"}
    config = hf.LlavaNextConfig(vision_config=vision, image_grid_pinpoints=PINPOINTS, **language(words, HIDDEN))
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=PINPOINTS)
    return randomized(config), hf.LlavaNextProcessor(images, words, 8, "default", template(), "<image>", 1)


def llava_onevision():
    words, limit = tokenizer("<image>", "<video>"), {"vision_aspect_ratio": "anyres_max_4"}
    config = hf.LlavaOnevisionConfig(
        vision_config=SIGLIP,
        image_grid_pinpoints=PINPOINTS,
        video_token_index=words.convert_tokens_to_ids("<video>"),
        **limit,
        **language(words, HIDDEN, model_type="qwen2"),
    )
    images = hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS)
    videos = hf.LlavaOnevisionVideoProcessor(size=SQUARE)
    return randomized(config), hf.LlavaOnevisionProcessor(images, words, videos, 16, "full", template(), **limit)


def internvl():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    words = tokenizer("<img>", video_token="<video>", **names)
    vision = {**ENCODER, "image_size": [32, 32], "patch_size": [8, 8], "use_qk_norm": True, "use_mean_pooling": False}
    text = language(words, HIDDEN, "<IMG_CONTEXT>", model_type="qwen2")
    images, videos = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6), hf.InternVLVideoProcessor(size=SQUARE)
    processor = hf.InternVLProcessor(images, words, videos, 4, template("<IMG_CONTEXT>"))
    return randomized(hf.InternVLConfig(vision_config=vision, **text)), processor


RECIPES = {
    "llava-clip": Recipe(lambda: random_models.llava(ENCODER, HIDDEN), Storage(torch.float16, 3, CLIP_NAMES)),
    "llava-siglip": Recipe(
        lambda: random_models.llava(ENCODER, HIDDEN, "siglip", layer=[-1, 1], strategy="full"),
        Storage(torch.float16, 1, CLIP_NAMES),
    ),
    "mistral3": Recipe(lambda: pixtral(merge=2), Storage(torch.bfloat16, 10, LLAVA_NAMES)),
    "pixtral": Recipe(lambda: pixtral(merge=1), Storage(torch.bfloat16, 6, LLAVA_NAMES)),
    "llava-next": Recipe(llava_next, Storage(torch.float16, 4, CLIP_NAMES)),
    "llava-onevision": Recipe(llava_onevision, Storage(torch.float16, 4, CLIP_NAMES), video=True),
    "internvl": Recipe(internvl, Storage(torch.bfloat16, 4, LLAVA_NAMES), video=True),
}
