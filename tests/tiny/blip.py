"""BLIP-2 and InstructBLIP."""

import torch
import transformers as hf

from tiny.recipe import (
    ENCODER,
    HIDDEN,
    SQUARE,
    Recipe,
    Storage,
)
from visionbridge.bench.random_models import randomized, text_config, tokenizer


def blip(family, llm):
    words = tokenizer()
    if llm == "t5":
        text = {"d_model": HIDDEN, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 3, "decoder_start_token_id": 0}
        text |= {"vocab_size": len(words), "eos_token_id": 2, "is_encoder_decoder": True, "tie_word_embeddings": False}
    else:
        text = text_config(words, HIDDEN, ffn_dim=64, word_embed_proj_dim=HIDDEN, max_position_embeddings=512)
    qformer = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = getattr(hf, f"{family}Config")(
        vision_config=ENCODER,
        qformer_config={**qformer, "vocab_size": len(words), "max_position_embeddings": 96},
        text_config={**text, "model_type": llm},
        num_query_tokens=6,
        image_token_index=words.convert_tokens_to_ids("<image>"),
    )
    reader = [tokenizer("[other]")] if family == "InstructBlip" else []
    processor = getattr(hf, f"{family}Processor")(hf.BlipImageProcessor(size=SQUARE), words, *reader, 6)
    return randomized(config), processor


RECIPES = {
    "blip2-opt": Recipe(lambda: blip("Blip2", "opt"), Storage(torch.float32, 2)),
    "blip2-t5": Recipe(lambda: blip("Blip2", "t5"), Storage(torch.float32, 2)),
    "instructblip": Recipe(lambda: blip("InstructBlip", "llama"), Storage(torch.float32, 4)),
}
