"""LightOnOCR, Mistral Large 4, Qianfan-OCR and VipLLaVA, whose towers are those of Pixtral, InternVL and LLaVA."""

import torch
import transformers as hf

from tiny.recipe import ENCODER, HIDDEN, SQUARE, Calls, Recipe, Storage
from visionbridge.bench import random_models
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer

_PIXTRAL = {**ENCODER, "model_type": "pixtral", "num_hidden_layers": 2, "image_size": 128, "patch_size": 4}


def lighton_ocr():
    tokens = {
        "image_token": "<|image_pad|>",
        "image_break_token": "<|vision_pad|>",
        "image_end_token": "<|vision_end|>",
    }
    words = tokenizer("<|image_pad|>", **tokens)
    text = language(words, HIDDEN, "<|image_pad|>", model_type="qwen3", head_dim=16)
    images = hf.PixtralImageProcessor(size={"longest_edge": 128}, patch_size=4)
    processor = hf.LightOnOcrProcessor(images, words, 4, 2, template("<|image_pad|>"))
    return randomized(hf.LightOnOcrConfig(vision_config=dict(_PIXTRAL), **text)), processor


def _lighton_inputs(model, processor, text, images):
    """The model fails on an edge of one patch. We give such an edge two, as the processor does if it is told to."""
    call = {"text": [text.replace("<image>", processor.image_token)], "images": [images] if images else None}
    inputs = processor(**call)
    if len(images) == 1 and 4 in (edges := inputs["image_sizes"][0].tolist()):
        height, width = (8 if edge == 4 else 4 for edge in edges)
        return processor(**call, patch_size={"height": height, "width": width})
    return inputs


def _as_mistral3(config):
    return config | {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}


def mistral_large4():
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    text = {"num_hidden_layers": 2, "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    text |= {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    text |= {"index_head_dim": 16, "index_n_heads": 2}
    config = hf.MistralLarge4Config(
        vision_config=dict(_PIXTRAL),
        text_config=text_config(words, HIDDEN, **text),
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=4)
    return randomized(config), hf.PixtralProcessor(images, words, 4, 2, template("[IMG]"))


def qianfan_ocr():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    words = tokenizer("<img>", **names)
    text = language(words, HIDDEN, "<IMG_CONTEXT>", model_type="qwen3", head_dim=16)
    config = hf.QianfanOCRConfig(vision_config={**ENCODER, "num_hidden_layers": 2}, image_seq_length=4, **text)
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6, **imagenet)
    return randomized(config), hf.QianfanOCRProcessor(images, words, 4, template())


def vipllava():
    model, processor = random_models.llava(ENCODER, HIDDEN)
    vision, text = model.config.vision_config, language(processor.tokenizer, HIDDEN)
    return randomized(hf.VipLlavaConfig(vision_config=vision, vision_feature_layers=[-2, -4, 1], **text)), processor


RECIPES = {
    "lighton-ocr": Recipe(lighton_ocr, Storage(torch.bfloat16, config=_as_mistral3)),
    "qianfan-ocr": Recipe(qianfan_ocr, Storage(torch.bfloat16, 2, converted=True)),
}
CALLS = {"lighton_ocr": Calls(inputs=_lighton_inputs)}
