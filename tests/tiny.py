"""A tiny model of each family, from transformers' own config and processor classes, with random weights.

Each has its real checkpoint's sub-models and tied tables, and weights that are exact in that checkpoint's dtype.
`published.save` writes it as that checkpoint is stored.
"""

from functools import partial

import torch
import transformers as hf
from published import STORAGE

from visionbridge.bench import random_models
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer

HIDDEN = 48
ENCODER = random_models.encoder_config(width=32, layers=3, heads=2, image=32, patch=8)
SQUARE = {"height": 32, "width": 32}
SIGLIP = {**ENCODER, "model_type": "siglip_vision_model", "vision_use_head": False}
QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
QWEN3 = {**QWEN, "out_hidden_size": HIDDEN, "num_position_embeddings": 49}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96], [96, 96], [64, 128]]
CELLS = 4, 150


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


def idefics2():
    words = tokenizer()
    perceiver = {"resampler_n_latents": 5, "resampler_depth": 2, "resampler_n_heads": 4, "resampler_head_dim": 16}
    config = hf.Idefics2Config(
        vision_config={**ENCODER, "image_size": 60, "patch_size": 6},
        perceiver_config={**perceiver, "num_key_value_heads": 2, "hidden_size": HIDDEN},
        **language(words, HIDDEN, model_type="mistral"),
    )
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 20, "longest_edge": 60}, do_image_splitting=True)
    return randomized(config), hf.Idefics2Processor(images, words, 5, template())


def idefics():
    words = tokenizer("<fake_token_around_image>", "<image>")
    perceiver = {"resampler_n_latents": 5, "resampler_depth": 2, "resampler_n_heads": 2, "resampler_head_dim": 16}
    config = hf.IdeficsConfig(
        **text_config(words, HIDDEN, num_hidden_layers=2, vocab_size=len(words) - 2),
        additional_vocab_size=2,
        vision_config={**ENCODER, "embed_dim": 32},
        perceiver_config={**perceiver, "use_resampler": True, "qk_layer_norms_perceiver": True},
        use_resampler=True,
    )
    model = randomized(config)
    for layer in model.model.gated_cross_attn_layers:
        torch.nn.init.ones_(layer.alpha_cross_attn)
    return model, hf.IdeficsProcessor(hf.IdeficsImageProcessor(image_size=32), words, image_size=32)


def qwen(*arguments, **text):
    """The smaller sizes of each generation tie their head to their table."""
    model, processor = random_models.qwen(*arguments, **text)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    return randomized(model.config), processor


_BUILDERS = {
    "idefics3": lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=96),
    "smolvlm": lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=80, family="SmolVLM"),
    "llava-clip": lambda: random_models.llava(ENCODER, HIDDEN),
    "llava-siglip": lambda: random_models.llava(ENCODER, HIDDEN, "siglip", layer=[-1, 1], strategy="full"),
    "qwen2-vl": lambda: qwen(
        "Qwen2VL", {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 4, "hidden_size": HIDDEN}, HIDDEN, CELLS
    ),
    "qwen2.5-vl": lambda: qwen(
        "Qwen2_5_VL",
        {**QWEN, "out_hidden_size": HIDDEN, "window_size": 32, "fullatt_block_indexes": [1]},
        HIDDEN,
        CELLS,
    ),
    "qwen3-vl": lambda: qwen(
        "Qwen3VL", {**QWEN3, "deepstack_visual_indexes": [0, 1]}, HIDDEN, CELLS, num_hidden_layers=3, head_dim=16
    ),
    "qwen3.5": lambda: qwen(
        "Qwen3_5",
        QWEN3,
        HIDDEN,
        CELLS,
        num_hidden_layers=2,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
        **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    ),
    "mistral3": lambda: pixtral(merge=2),
    "pixtral": lambda: pixtral(merge=1),
    "llava-next": llava_next,
    "llava-onevision": llava_onevision,
    "internvl": internvl,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "paligemma": paligemma,
    "blip2-opt": lambda: blip("Blip2", "opt"),
    "blip2-t5": lambda: blip("Blip2", "t5"),
    "instructblip": lambda: blip("InstructBlip", "llama"),
    "idefics2": idefics2,
    "idefics": idefics,
}


@torch.no_grad()
def _as_published(name):
    model, processor = _BUILDERS[name]()
    norm = getattr(model.get_decoder(), "norm", None)
    if norm is not None and model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        # A random model with a tied head is certain that each token repeats, which hides faults. Mixed signs end that.
        offset = (norm(torch.ones(HIDDEN)) - norm.weight).round()
        norm.weight.copy_(torch.tensor([0.3, -0.3]).repeat(HIDDEN // 2) - offset)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.to(STORAGE[name].dtype))
    return model, processor


MODELS = {name: partial(_as_published, name) for name in _BUILDERS}
