"""LFM2-VL, MiniCPM-V and DeepSeek-OCR 2, which make views of different sizes from one image."""

import torch
import transformers as hf

from tiny.recipe import HIDDEN, Calls, Recipe, Storage
from visionbridge.bench import random_edge
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer

ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def lfm2_vl(**images):
    """Its table of positions is enlarged for some edges and shrunk for others, as the real one is."""
    sizes = {"tile_size": 64, "min_image_tokens": 16, "max_image_tokens": 64}
    return random_edge.lfm2_vl(ENCODER | {"patch_size": 4, "num_patches": 64}, 64, HIDDEN, **sizes | images)


def lfm2_vl_inputs(model, processor, text, images):
    """Its chat template writes the first token, so a bare text must ask for it."""
    return processor(text=[text], images=[images] if images else None, add_special_tokens=True, return_tensors="pt")


def minicpm(name="MiniCPMV4_6", mode="16x", **images):
    names = {"image_start": "<picture>", "image_end": "</picture>", "slice_start": "<slice>", "slice_end": "</slice>"}
    names |= {"image_id_start": "<image_id>", "image_id_end": "</image_id>", "image": "<|image_pad|>"}
    words = tokenizer("<|video_pad|>", video_token="<|video_pad|>", **{f"{k}_token": v for k, v in names.items()})
    text = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    config = getattr(hf, f"{name}Config")(
        vision_config=ENCODER | {"patch_size": 2, "image_size": 2 * 70},
        insert_layer_id=0,
        downsample_mode=mode,
        tie_word_embeddings=True,
        video_token_id=words.video_token_id,
        **language(words, HIDDEN, "<|image_pad|>", model_type="qwen3_5_text", tie_word_embeddings=True, **text),
    )
    settings = {"patch_size": 2, "scale_resolution": 40, "downsample_mode": mode}
    processors = (
        getattr(hf, f"{name}ImageProcessor")(**settings | images),
        getattr(hf, f"{name}VideoProcessor")(**settings),
    )
    return randomized(config), getattr(hf, f"{name}Processor")(
        *processors, words, template("<|image_pad|>", "<|video_pad|>")
    )


def deepseek_ocr2():
    """The model has queries only for 48 x 48 and 64 x 64 patches, so only the patches are shrunk."""
    words = tokenizer(image_token="<image>")
    sam = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "global_attn_indexes": [1]}
    sam |= {"image_size": 128, "patch_size": 2, "mlp_dim": 32, "output_channels": 16, "downsample_channels": [16, 64]}
    encoder = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "rope_theta": 1e6}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
    experts |= {"topk_group": 1, "num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
    config = hf.DeepseekOcr2Config(
        vision_config={
            "sam_config": sam,
            "encoder_config": encoder | {"num_attention_heads": 4, "num_key_value_heads": 2},
        },
        text_config=text_config(words, HIDDEN, **experts),
        image_token_id=words.image_token_id,
    )
    images = hf.DeepseekOcr2ImageProcessor(size={"height": 128, "width": 128}, tile_size=96)
    return randomized(config), hf.DeepseekOcr2Processor(images, words, template(), patch_size=2)


# To the names that DeepSeek's own code saved, from which transformers converts as it loads.
DEEPSEEK_NAMES = {
    r"(sam_encoder\.layers\.\d+\.)layer_norm": r"\1norm",
    r"sam_encoder\.layers": "sam_encoder.blocks",
    r"patch_embed\.projection": "patch_embed.proj",
    **{rf"neck\.{name}": f"neck.{i}" for i, name in enumerate(["conv1", "layer_norm1", "conv2", "layer_norm2"])},
    r"proj\.conv1": "net_2",
    r"proj\.conv2": "net_3",
    r"vision_tower\.sam_encoder": "sam_model",
    r"vision_tower\.vision_encoder": "qwen2_model.model.model",
    r"vision_tower\.(query_\d+)_resolution": r"qwen2_model.\1",
    "multi_modal_projector": "projector.layers",
    "view_separator": "view_seperator",
    r"language_model\.": "",
}
RECIPES = {
    "deepseek-ocr2": Recipe(deepseek_ocr2, Storage(torch.bfloat16, 1, DEEPSEEK_NAMES)),
    "lfm2-vl": Recipe(
        lfm2_vl, Storage(torch.bfloat16, 1, {r"^model\.vision_tower\.": "model.vision_tower.vision_model."})
    ),
    "minicpm-v": Recipe(minicpm, Storage(torch.bfloat16), video=True),
}
CALLS = {"lfm2_vl": Calls(inputs=lfm2_vl_inputs)}
