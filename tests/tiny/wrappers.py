"""The models that wrap another and have no chat: ColPali, ColQwen2, pi0 and pi0.5."""

import copy
from functools import partial

import torch
import transformers as hf

from tiny.recipe import CELLS, HIDDEN, SIGLIP, SQUARE, Calls, Recipe, Storage
from visionbridge.bench import random_models
from visionbridge.bench.random_models import language, randomized, text_config, tokenizer

JOINTS = 5
COLPALI_NAMES = {
    r"^vlm\.language_model\.": "vlm.language_model.model.",
    r"^vlm\.vision_tower\.": "vlm.vision_tower.vision_model.",
}
# LeRobot's, which has each embedding table only as the head that it is tied to.
PI0_NAMES = {
    r"^model\.vlm\.language_model\.embed_tokens": "paligemma_with_expert.paligemma.lm_head",
    r"^model\.dit\.embed_tokens": "paligemma_with_expert.gemma_expert.lm_head",
    r"^model\.vlm\.vision_tower": "paligemma_with_expert.paligemma.model.vision_tower.vision_model",
    r"^model\.vlm": "paligemma_with_expert.paligemma.model",
    r"^model\.dit": "paligemma_with_expert.gemma_expert.model",
    r"^embed_action_time\.": "",
}
QWEN2 = {"depth": 2, "embed_dim": 32, "num_heads": 2, "patch_size": 4, "hidden_size": HIDDEN}


def paligemma_config(words, side=32):
    text = language(words, HIDDEN, model_type="gemma", head_dim=16, num_hidden_layers=2, num_key_value_heads=1)
    vision = SIGLIP | {"num_hidden_layers": 2, "image_size": side, "patch_size": side // 4}
    return hf.PaliGemmaConfig(vision_config=vision, projection_dim=HIDDEN, **text)


def retriever(name, vlm):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = getattr(hf, f"{name}Config")(vlm_config=vlm.config, embedding_dim=16)
        model = getattr(hf, f"{name}ForRetrieval")(config).eval()
    model.vlm.load_state_dict(vlm.model.state_dict())
    return model


def colpali():
    words = tokenizer(image_token="<image>")
    processor = hf.ColPaliProcessor(hf.SiglipImageProcessor(size=SQUARE, image_seq_length=16), words)
    return retriever("ColPali", randomized(paligemma_config(words))), processor


def colqwen2(family="Qwen2VL", vision=QWEN2):
    vlm, own = random_models.qwen(family, vision, HIDDEN, CELLS)
    return retriever("ColQwen2", vlm), hf.ColQwen2Processor(own.image_processor, own.tokenizer)


def policy(name):
    words, box = tokenizer(image_token="<image>"), {"max_height": 48, "max_width": 48}
    images = hf.PI0ImageProcessor(size=box, pad_size={"height": 48, "width": 48}, image_seq_length=16)
    statistics = {"state_mean": [0.1] * JOINTS, "state_std": [2.0] * JOINTS}
    processor = getattr(hf, f"{name}Processor")(images, words, **statistics)
    expert = text_config(words, 32, model_type="gemma", head_dim=16, num_hidden_layers=2)
    expert |= {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 24}
    config = getattr(hf, f"{name}Config")(vlm_config=paligemma_config(words, 48), dit_config=expert)
    return randomized(config), processor


def page_inputs(model, processor, text, images):
    processor = copy.copy(processor)
    marker = processor.image_token if model.config.model_type == "colqwen2" else ""
    processor.visual_prompt_prefix = text.replace("<image>", marker)
    return processor(images=images)


def page_rows(model, processor, image):
    inputs = processor(images=[image])
    if model.config.model_type == "colpali":
        return model.vlm.get_image_features(inputs["pixel_values"]).pooler_output[0].numpy()
    return model.vlm.visual(inputs["pixel_values"][0], grid_thw=inputs["image_grid_thw"]).pooler_output.numpy()


def robot_inputs(model, processor, text, images):
    return processor(images=[images], text=[text.replace("<image>", "")], padding=False)


def camera_rows(model, processor, image):
    (pixels,) = robot_inputs(model, processor, "", [image])["pixel_values"]
    return model.model.vlm.get_image_features(pixels).pooler_output[0].numpy()


NO_CHAT = ("generation",)
RECIPES = {
    "colpali": Recipe(colpali, Storage(torch.bfloat16, 2, COLPALI_NAMES), lacks=NO_CHAT),
    "colqwen2": Recipe(colqwen2, Storage(torch.bfloat16, 1, {r"^vlm\.": "vlm.model."}), lacks=NO_CHAT),
} | {
    name.lower(): Recipe(partial(policy, name), Storage(torch.float32, 1, PI0_NAMES), lacks=NO_CHAT)
    for name in ("PI0", "PI05")
    if hasattr(hf, f"{name}Config") and hasattr(hf.PI0Processor, "normalize")  # not in our oldest transformers
}
CALLS = dict.fromkeys(("colpali", "colqwen2"), Calls(page_inputs, page_rows))
CALLS |= dict.fromkeys(("pi0", "pi05"), Calls(robot_inputs, camera_rows))
