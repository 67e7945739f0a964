"""Qwen4, Cosmos3-Omni and the thinkers of the Qwen Omni models."""

import torch
import transformers as hf

from tiny.recipe import CELLS, HIDDEN, QWEN, QWEN3, Recipe, Storage
from visionbridge.bench import random_models
from visionbridge.bench.random_models import randomized, template, text_config, tokenizer

_LAYERS = {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 97, "split_ngram_parts": 2}
_OMNI_TOKENS = {
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    **{f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")},
}
_THINKER_NAMES = {
    r"^model\.language_model\.": "model.",
    r"^model\.(?=visual|audio_tower)": "",
    "^(?!talker)": "thinker.",
}


def qwen4(name):
    """The two with experts also look up n-grams of the prompt's ids."""
    more = {} if name == "Qwen4" else {**_EXPERTS, **_NGRAMS, "shared_expert_intermediate_size": 16}
    return _with_qwen3_processor(name, QWEN3, **_LAYERS, **more)


def cosmos3():
    return _with_qwen3_processor("Cosmos3Omni", {**QWEN3, "deepstack_visual_indexes": [0]}, head_dim=16)


def _with_qwen3_processor(name, vision, **text):
    model, processor = random_models.qwen("Qwen3VL", QWEN3, HIDDEN, CELLS, head_dim=16)
    tokens = {key: value for key, value in model.config.to_dict().items() if key.endswith("_token_id")}
    text = text_config(processor.tokenizer, HIDDEN, rope_parameters=model.config.text_config.rope_parameters, **text)
    return randomized(getattr(hf, f"{name}Config")(vision_config=dict(vision), text_config=text, **tokens)), processor


def thinker(name, vision, **text):
    words, side = tokenizer("<|IMAGE|>", **_OMNI_TOKENS), vision["patch_size"] * 2
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "num_mel_bins": 8}
    config = getattr(hf, f"{name}ThinkerConfig")(
        audio_config={**audio, "output_dim": HIDDEN, "downsample_hidden_size": 4},
        vision_config=vision,
        text_config=text_config(words, HIDDEN, rope_parameters=rope, tie_word_embeddings=False, **text),
        **{f"{kind}_token_id": getattr(words, f"{kind}_token_id") for kind in ("image", "video", "audio")},
        vision_start_token_id=words.vision_bos_token_id,
        audio_start_token_id=words.audio_bos_token_id,
    )
    size = {"shortest_edge": CELLS[0] * side**2, "longest_edge": CELLS[1] * side**2}
    settings = {"size": size, "patch_size": vision["patch_size"]}
    # Above the real 128,000, so that the tests' longest clip fits. Python would shrink it, and C++ would refuse it.
    videos = hf.Qwen2VLVideoProcessor(**settings, max_video_tokens=160_000)
    parts = hf.Qwen2VLImageProcessor(**settings), videos, hf.WhisperFeatureExtractor()
    markers = (f"<|vision_bos|><|{kind}|><|vision_eos|>" for kind in ("IMAGE", "VIDEO"))
    return randomized(config), getattr(hf, f"{name}Processor")(*parts, words, template(*markers))


def _as_whole_model(config):
    return {"model_type": config["model_type"].removesuffix("_thinker"), "thinker_config": config, "talker_config": {}}


_OMNI = Storage(torch.bfloat16, 4, _THINKER_NAMES, ("talker.codec_head.weight",), config=_as_whole_model)
# The processor's bounds on a frame are in pixels, whatever the patches' size, so these are the real patches.
_WINDOWED = {**QWEN, "depth": 2, "patch_size": 14, "out_hidden_size": HIDDEN, "fullatt_block_indexes": [1]}
_DEEPSTACK = {**QWEN3, "depth": 2, "deepstack_visual_indexes": [0]}

RECIPES = {
    "qwen4-exp": Recipe(lambda: qwen4("Qwen4Exp"), Storage(torch.bfloat16, 3, converted=True), video=True),
    "qwen2.5-omni": Recipe(lambda: thinker("Qwen2_5Omni", _WINDOWED), _OMNI, video=True),
    "qwen3-omni": Recipe(lambda: thinker("Qwen3OmniMoe", _DEEPSTACK, head_dim=16, **_EXPERTS), _OMNI),
}
