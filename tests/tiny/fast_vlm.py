"""FastVLM."""

import torch
import transformers as hf

from tiny.recipe import HIDDEN, Recipe, Storage
from visionbridge.bench.random_models import language, randomized, template, tokenizer


@torch.no_grad()
def fast_vlm():
    words, side = tokenizer(), 128
    stages = {"inference_mode": True, "layers": [1] * 5, "embed_dims": [8, 16, 16, 64, 64]}
    vision = {"model_type": "timm_wrapper", "architecture": "fastvit_mci3", "hidden_size": 128, "model_args": stages}
    text = language(words, HIDDEN, model_type="qwen2")
    model = randomized(hf.FastVlmConfig(vision_config=vision, tie_word_embeddings=True, **text))
    for name, parameter in model.model.vision_tower.named_parameters():
        if name.endswith("reparam_conv.weight"):  # no norm follows these, so the image would fade at each activation
            parameter *= 1.45
    for name, buffer in model.model.vision_tower.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer += torch.linspace(-0.3, 0.3, len(buffer))
    images = hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side, image_mean=[0] * 3, image_std=[1] * 3)
    return model, hf.LlavaProcessor(images, words, 64, chat_template=template())


RECIPES = {"fast-vlm": Recipe(fast_vlm, Storage(torch.bfloat16))}
