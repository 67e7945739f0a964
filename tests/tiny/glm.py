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


RECIPES = {
    "glm-ocr": Recipe(
        lambda: random_documents.glm("GlmOcr", "Glm46V", dict(VISION), bounds(*CELLS)),
        Storage(torch.bfloat16, extra=("model.language_model.layers.16.eh_proj.weight",)),
        video=True,
    ),
    "glm-4.1v": Recipe(glm4v, Storage(torch.bfloat16, 4), video=True),
}
