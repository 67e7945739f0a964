"""Models that cut an image into a grid of tiles: GOT-OCR2, Granite Docling 2, Cohere's two and Llama 4."""

import torch
import transformers as hf

from tiny.recipe import CLIP_NAMES, ENCODER, HIDDEN, LLAVA_NAMES, SIGLIP, SQUARE, Calls, Recipe, Storage
from visionbridge.bench.random_models import language, randomized, template, text_config, tokenizer
from visionbridge.export.families.got_ocr2 import CHAT_TEMPLATE

TWO_LAYERS = {"num_hidden_layers": 2}


def got_ocr2():
    """12 x 12 patches, which windows of 5 cover with a margin, as those of 14 do the real 64 x 64."""
    words = tokenizer("<|im_start|>", "<|im_end|>", "<img>", "</img>", "<imgpad>")
    vision = {"hidden_size": 32, "num_attention_heads": 2, "mlp_dim": 64, "output_channels": 16, **TWO_LAYERS}
    vision |= {"image_size": 192, "window_size": 5, "global_attn_indexes": [1]}
    text = language(words, HIDDEN, "<imgpad>", model_type="qwen2", tie_word_embeddings=True)
    images = hf.GotOcr2ImageProcessor(size={"height": 192, "width": 192})
    processor = hf.GotOcr2Processor(images, words, CHAT_TEMPLATE)
    return randomized(hf.GotOcr2Config(vision_config=vision, **text)), Conversing(processor, tokens=9)


class Conversing:
    """GOT-OCR2's processor, called as the others are.

    It must be told a tile's tokens if they are not 256, takes a prompt's images in a flat list, and insists on one.
    """

    def __init__(self, own, tokens):
        self.own, self.tokens = own, tokens

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "own"), name)

    def __call__(self, text, images=None, return_tensors=None, add_special_tokens=True, **_):
        flat = [image for group in images or () for image in (group if isinstance(group, list) else [group])]
        options = {"return_tensors": return_tensors, "add_special_tokens": add_special_tokens}
        if not flat:
            return self.tokenizer(text, **options)
        return self.own(text=text, images=flat, num_image_tokens=self.tokens, **options)

    apply_chat_template = hf.ProcessorMixin.apply_chat_template


def granite_docling():
    """The 500M model, with its fine path, its router, and more tiles for a wide page."""
    words = tokenizer()
    vision = {**ENCODER, "patch_size": 4, "out_hidden_size": HIDDEN, "deepstack_visual_indexes": [0, 1]}
    # With the real factors, random layers would change the scaled embeddings too little for an image to matter.
    factors = {"residual_multiplier": 4.0, "attention_multiplier": 0.25, "logits_scaling": 1.0}
    config = hf.GraniteDoclingConfig(
        vision_config=vision,
        text_config=text_config(words, HIDDEN, **TWO_LAYERS, **factors),
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        density_router_hidden_size=8,
    )
    spreads = {"dense_max_patches": 9, "dense_min_aspect": 1.4, "dense_max_aspect": 2.5, "dense_max_scale": 0.75}
    images = hf.GraniteDoclingImageProcessor(size=SQUARE, max_patches=6, **spreads)
    return randomized(config), hf.GraniteDoclingProcessor(images, words, 4, template())


def cohere_language(words):
    return language(words, HIDDEN, "<|IMG_PATCH|>", model_type="cohere2", logit_scale=0.25)


def cohere_model(config):
    model = randomized(config)
    # A last norm that subtracts the mean gets its mixed signs from `tiny.MODELS` only if it starts from zero.
    torch.nn.init.zeros_(model.get_decoder().norm.weight)
    return model


def aya_vision():
    tiles = [f"TILE_{number}" for number in (*range(1, 7), "GLOBAL")]
    words = tokenizer("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", *tiles)
    config = hf.AyaVisionConfig(vision_config=SIGLIP, alignment_intermediate_size=256, **cohere_language(words))
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return cohere_model(config), hf.AyaVisionProcessor(images, words, 16, 32, chat_template=template())


def cohere2_vision():
    names = {"boi_token": "<|START_OF_IMG|>", "eoi_token": "<|END_OF_IMG|>", "image_token": "<|IMG_PATCH|>"}
    words = tokenizer("<|IMG_PATCH|>", img_line_break_token="<|IMG_LINE_BREAK|>", **names)
    config = hf.Cohere2VisionConfig(vision_config=SIGLIP, alignment_intermediate_size=256, **cohere_language(words))
    images = hf.Cohere2VisionImageProcessor(size=SQUARE, max_patches=6, patch_size=2)
    return cohere_model(config), hf.Cohere2VisionProcessor(images, words, template("<|IMG_PATCH|>"))


def llama4():
    separators = "<|tile_x_separator|>", "<|tile_y_separator|>"
    words = tokenizer("<|image|>", "<|image_start|>", "<|image_end|>", "<|patch|>", *separators)
    widths = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 64)
    experts = {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
    config = hf.Llama4Config(
        vision_config={**ENCODER, **TWO_LAYERS, **widths, "rope_theta": 10000},
        text_config=text_config(words, HIDDEN, **experts),
        image_token_index=words.convert_tokens_to_ids("<|patch|>"),
    )
    model = randomized(config)
    # The processor gives bfloat16, which a model in float32 cannot take.
    model.vision_model.patch_embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    images = hf.Llama4ImageProcessor(size=SQUARE, max_patches=6)
    return model, hf.Llama4Processor(images, words, 8, chat_template=template("<|image|>"))


def llama4_rows(model, processor, image):
    pixels = processor.image_processor(image, return_tensors="pt")["pixel_values"]
    return model.multi_modal_projector(model.vision_model(pixels).last_hidden_state).flatten(0, 1).numpy()


RECIPES = {
    "got-ocr2": Recipe(got_ocr2, Storage(torch.bfloat16, 1, LLAVA_NAMES)),
    "aya-vision": Recipe(aya_vision, Storage(torch.float16, 4, CLIP_NAMES)),
    "cohere2-vision": Recipe(
        cohere2_vision, Storage(torch.float16, 5, {r"^model\.vision_tower\.": "model.vision_tower.vision_model."})
    ),
    "llama4": Recipe(llama4, Storage(torch.bfloat16, 5)),
}
if hasattr(hf, "GraniteDoclingConfig"):
    RECIPES["granite-docling"] = Recipe(granite_docling, Storage(torch.bfloat16))
CALLS = {"llama4": Calls(rows=llama4_rows)}
