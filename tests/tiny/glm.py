"""GLM-OCR and the GLM-4V line."""

import torch

from tiny.recipe import CELLS, HIDDEN, Recipe, Storage
from visionbridge.bench import random_documents

VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
VISION |= {"out_hidden_size": HIDDEN, "image_size": 28}
# GLM-4V rotates half of each head.
HALF_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}


def bounds(least, most):
    """From merged patches. A pair of frames has twice the pixels, and an image counts as one."""
    return {"size": {"shortest_edge": least * 2 * 8**2, "longest_edge": most * 2 * 8**2}}


def glm4v(family="Glm4v", processing="Glm4v", **text):
    settings = bounds(*CELLS), bounds(CELLS[0], 2 * CELLS[1])
    return random_documents.glm(family, processing, dict(VISION), *settings, rope_parameters=dict(HALF_ROPE), **text)


def glm5():
    """Its LLM has both kinds of attention, and several residual streams."""
    text = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "rope_parameters": None}
    text |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim", "index_head_dim"], 16)
    text |= {"linear_head_dim": 16, "linear_num_heads": 2, "index_n_heads": 2, "hc_sinkhorn_iters": 2}
    vision = VISION | {"projection_intermediate_size": 64, "swiglu_limit": 2.0}
    images = {"min_image_tokens": CELLS[0], "max_image_tokens": CELLS[1]}
    videos = images | {"max_image_tokens": 3 * CELLS[1]}
    return random_documents.glm("Glm5Next", "Glm5Next", vision, images, videos, **text)


RECIPES = {
    "glm-ocr": Recipe(
        lambda: random_documents.glm("GlmOcr", "Glm46V", dict(VISION), bounds(*CELLS)),
        Storage(torch.bfloat16, extra=("model.language_model.layers.16.eh_proj.weight",)),
        video=True,
    ),
    "glm-4.1v": Recipe(glm4v, Storage(torch.bfloat16, 4), video=True),
    "glm-5": Recipe(glm5, Storage(torch.bfloat16, 4, converted=True), video=True),
}
