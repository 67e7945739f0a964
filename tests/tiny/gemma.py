"""Gemma 3, Gemma 4 and PaliGemma."""

import torch
import transformers as hf

from tiny.recipe import (
    CLIP_NAMES,
    HIDDEN,
    SIGLIP,
    SQUARE,
    Recipe,
    Storage,
)
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer


def gemma3():
    words = tokenizer("<boi>", boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    config = hf.Gemma3Config(
        vision_config=SIGLIP,
        text_config=text_config(words, HIDDEN, head_dim=16, **layers),
        mm_tokens_per_image=4,
        image_token_index=words.image_token_id,
    )
    return randomized(config), hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), words, template("<boi>"), 4)


@torch.no_grad()
def gemma4():
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>", "audio_token": "<audio>"}
    words = tokenizer("<|video|>", boa_token="<boa>", eoa_token="<eoa>", **tokens)
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 90}
    layers |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
    per_layer = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(words)}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "patch_size": 4}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 512}
    config = hf.Gemma4Config(
        audio_config={"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32},
        vision_config={**vision, "standardize": True, "use_clipped_linears": True},
        text_config=text_config(
            words, HIDDEN, head_dim=16, global_head_dim=16, use_bidirectional_attention="vision", **layers, **per_layer
        ),
        image_token_id=words.image_token_id,
        audio_token_id=words.audio_token_id,
        video_token_id=words.convert_tokens_to_ids("<|video|>"),
    )
    model = randomized(config)
    for name, buffer in model.model.vision_tower.named_buffers():
        if name.endswith(("_min", "_max")):
            buffer.fill_(2.5 if name.endswith("_max") else -2.5)
        elif name.startswith("std_"):
            buffer.copy_(torch.linspace(0.5, 1.5, len(buffer)))
        if name.endswith("q_proj.input_min"):  # its attention has no scale of its own
            model.model.vision_tower.get_submodule(name.rpartition(".q_proj")[0]).q_norm.weight /= 4
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=140)
    others = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor(patch_size=4)
    return model, hf.Gemma4Processor(others[0], images, words, others[1], template("<soft>", "<|video|>"))


def paligemma():
    words = tokenizer(image_token="<image>")
    images = hf.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    processor = hf.PaliGemmaProcessor(images, words)
    text = language(words, HIDDEN, model_type="gemma", head_dim=16, num_hidden_layers=2)
    return randomized(hf.PaliGemmaConfig(vision_config=SIGLIP, projection_dim=HIDDEN, **text)), processor


RECIPES = {
    "gemma3": Recipe(gemma3, Storage(torch.bfloat16, 2, CLIP_NAMES)),
    "gemma4": Recipe(gemma4, Storage(torch.bfloat16), video=True),
    "paligemma": Recipe(paligemma, Storage(torch.float32, 3, CLIP_NAMES)),
}
