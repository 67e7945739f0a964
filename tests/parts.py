"""Tiny encoders and LLMs in folders, as separate parts."""

import timm
import torch
import transformers as hf
from tiny import ENCODER, HIDDEN, SQUARE

from visionbridge.bench import random_models

TEMPLATE = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
ENCODERS = {
    "clip": lambda **e: (
        hf.CLIPModel(hf.CLIPConfig(vision_config=e, text_config=TEXT)),
        hf.CLIPImageProcessor(**CROPPED),
    ),
    "siglip": lambda **e: (
        hf.SiglipVisionModel(hf.SiglipVisionConfig(**e)),
        hf.SiglipImageProcessor(size={"height": e["image_size"], "width": e["image_size"]}),
    ),
    "dinov2": lambda **e: (
        hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**e | {"image_size": 48})),
        hf.BitImageProcessor(**CROPPED),
    ),
    "vit": lambda **e: (hf.ViTForImageClassification(hf.ViTConfig(**e)), hf.ViTImageProcessor(size=SQUARE)),
}


@torch.no_grad()
def save_encoder(folder, kind, **sizes):
    torch.manual_seed(0)
    if kind == "timm":
        arguments = {"img_size": 96, "embed_dim": 32, "depth": 3, "num_heads": 2}
        model = timm.create_model(
            "vit_tiny_patch16_224", pretrained_cfg_overlay={"input_size": (3, 96, 96), "crop_pct": 0.93}, **arguments
        )
        folder.mkdir()
        timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
        return model.eval()
    model, processor = ENCODERS[kind](**ENCODER | sizes)
    for parameter in model.parameters():
        parameter.add_(torch.randn(parameter.shape) / (8 if parameter.ndim < 2 else 2 * parameter[0].numel() ** 0.5))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval()


def save_llm(folder, hidden=HIDDEN, placeholder=False, **settings):
    torch.manual_seed(0)
    words = random_models.tokenizer("<image>" if placeholder else "<other>")
    words.chat_template = TEMPLATE
    config = hf.LlamaConfig(**random_models.text_config(words, hidden, initializer_range=0.2, **settings))
    model = hf.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model
