"""Gemma 3, Gemma 3n, Gemma 4 and PaliGemma."""

import copy

import torch
import transformers as hf
from PIL import Image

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
def gemma3n():
    from timm.models._efficientnet_builder import decode_arch_def

    # In the real order: the text's tokens, then those that the image's projector embeds, and then the audio's.
    words = tokenizer("<boi>", "<boa>")
    tokens = {"eoi_token": "<eoi>", "image_token": "<soft>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
    first = len(words)
    words.add_tokens(list(tokens.values()), special_tokens=True)
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=words.backend_tokenizer,
        **{name: getattr(words, name) for name in ("pad_token", "bos_token", "eos_token", "padding_side")},
        extra_special_tokens=tokens | {"boi_token": "<boi>", "boa_token": "<boa>"},
    )
    # One block of each of the real tower's kinds. Its last two stages are fused, and pooled by 3 x 3.
    stages = [
        ["er_r1_k3_s2_e2_c16"],
        ["uir_r1_a3_k5_s2_e2_c32", "mqa_r1_k3_h3_v2_s1_d16_c32", "uir_r1_a0_k0_s1_e2_c32"],
        ["uir_r1_a5_k5_s2_e2_c32", "mqa_r1_k3_h2_s1_d24_c32", "uir_r1_a0_k0_s1_e2_c32"],
    ]
    tower = {"block_args": decode_arch_def(stages), "stem_size": 16, "msfa_output_resolution": 4}
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}
    layers |= {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "laurel_rank": 4}
    per_layer = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": first}
    audio = {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2}
    config = hf.Gemma3nConfig(
        vision_config={"model_args": copy.deepcopy(tower), "vocab_offset": first, "vocab_size": 2},
        audio_config={**audio, "sscp_conv_channel_size": [4, 4], "vocab_offset": first + 2, "vocab_size": 2},
        text_config=text_config(words, HIDDEN, head_dim=16, **layers, **per_layer),
        vision_soft_tokens_per_image=16,
        image_token_id=words.image_token_id,
        audio_token_id=words.audio_token_id,
    )
    model = randomized(config)
    model.config.vision_config.model_args = tower  # timm has consumed the copy
    for name, parameter in model.model.vision_tower.named_parameters():
        if name.endswith("gamma"):
            parameter += 0.5
    size = {"height": 96, "width": 96}
    images = hf.SiglipImageProcessor(size=size, do_normalize=False, resample=Image.Resampling.BILINEAR)
    sounds = hf.Gemma3nAudioFeatureExtractor()
    return model, hf.Gemma3nProcessor(sounds, images, words, template("<soft>"), image_seq_length=16)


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


def gemma4_unified():
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>", "audio_token": "<audio>"}
    words = tokenizer("<|video|>", boa_token="<boa>", eoa_token="<eoa>", **tokens)
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 90}
    layers |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 30.0}
    config = hf.Gemma4UnifiedConfig(
        audio_config={"audio_embed_dim": 16},
        vision_config={"patch_size": 4, "mm_embed_dim": HIDDEN, "output_proj_dims": HIDDEN},
        text_config=text_config(
            words, HIDDEN, head_dim=16, global_head_dim=32, use_bidirectional_attention="vision", **layers
        ),
        image_token_id=words.image_token_id,
        audio_token_id=words.audio_token_id,
        video_token_id=words.convert_tokens_to_ids("<|video|>"),
    )
    images = hf.Gemma4UnifiedImageProcessor(patch_size=4, max_soft_tokens=140)
    sounds, videos = hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedVideoProcessor(patch_size=4)
    return randomized(config), hf.Gemma4UnifiedProcessor(sounds, images, words, videos, template("<soft>", "<|video|>"))


def paligemma():
    words = tokenizer(image_token="<image>")
    images = hf.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    processor = hf.PaliGemmaProcessor(images, words)
    text = language(words, HIDDEN, model_type="gemma", head_dim=16, num_hidden_layers=2)
    return randomized(hf.PaliGemmaConfig(vision_config=SIGLIP, projection_dim=HIDDEN, **text)), processor


UNIFIED_NAMES = {r"embed_vision\.(?=patch_|pos_)": "vision_embedder.", r"multimodal_embedder\.": ""}
RECIPES = {
    "gemma3": Recipe(gemma3, Storage(torch.bfloat16, 2, CLIP_NAMES)),
    "gemma3n": Recipe(gemma3n, Storage(torch.bfloat16, 3)),
    "gemma4": Recipe(gemma4, Storage(torch.bfloat16), video=True),
    "gemma4-unified": Recipe(gemma4_unified, Storage(torch.bfloat16, 1, UNIFIED_NAMES), True, ("blocks", "fp8")),
    "paligemma": Recipe(paligemma, Storage(torch.float32, 3, CLIP_NAMES)),
}
