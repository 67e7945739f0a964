"""HunyuanOCR."""

import torch
import transformers
from tokenizers import processors

from tiny.recipe import CELLS, HIDDEN, Recipe, Storage
from visionbridge.bench.random_models import randomized, template, text_config, tokenizer

VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"patch_size": 4, "max_image_size": 28}
TOKENS = {"image_start_token": "<hy_start>", "image_token": "<hy_image>", "image_end_token": "<hy_end>"}
NAMES = {
    r"^model\.vision_tower\.": "vit.",
    r"^model\.language_model\.": "model.",
    r"patch_merger\.": "perceive.",
    r"proj_conv\.": "proj.0.",
    r"proj_out\.": "proj.2.",
    r"layer_norm1": "input_layernorm",
    r"layer_norm2": "post_attention_layernorm",
    r"mlp\.fc1": "mlp.dense_h_to_4h",
    r"mlp\.fc2": "mlp.dense_4h_to_h",
}


def hunyuan(axes=(2, 2, 2, 2)):
    vocabulary = tokenizer("<hy_newline>", **TOKENS)
    # Its chat template writes the first token, and its tokenizer adds none.
    vocabulary.backend_tokenizer.post_processor = processors.ByteLevel()
    rope = {"rope_type": "xdrope", "rope_theta": 10.0, "alpha": 10.0, "factor": 1.0, "xdrope_section": list(axes)}
    config = transformers.HunYuanVLConfig(
        vision_config=dict(VISION),
        text_config=text_config(vocabulary, HIDDEN, head_dim=16, rope_parameters=rope),
        image_token_id=vocabulary.image_token_id,
    )
    images = transformers.HunYuanVLImageProcessor(min_pixels=CELLS[0] * 8**2, max_pixels=CELLS[1] * 8**2, patch_size=4)
    chat = "<s>" + template("".join(TOKENS.values()))
    return randomized(config), transformers.HunYuanVLProcessor(images, vocabulary, chat)


RECIPES = {"hunyuan-ocr": Recipe(hunyuan, Storage(torch.bfloat16, 4, NAMES))}
