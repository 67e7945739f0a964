"""PaddleOCR-VL."""

import pytest
import torch

from tiny.recipe import CELLS, HIDDEN, QWEN_NAMES, Recipe, Storage
from visionbridge.bench import random_documents, random_models

# As in the real one, the table's image is not whole patches, and the fewest pixels are not whole merged patches.
ENCODER = random_models.encoder_config(width=32, layers=2, heads=2, image=30, patch=4)
PIXELS = CELLS[0] * 8**2 - 5, CELLS[1] * 8**2
UNUSED = "visual.vision_model.embeddings.packing_position_embedding.weight", "visual.vision_model.head.probe"


def paddleocr():
    model, processor = random_documents.paddleocr(dict(ENCODER), HIDDEN, PIXELS)
    if model.model.visual.vision_model.embeddings.interpolation_align_corners:
        pytest.skip("export refuses PaddleOCR-VL with this transformers")
    return model, processor


RECIPES = {
    "paddleocr-vl": Recipe(
        paddleocr,
        Storage(torch.bfloat16, names=QWEN_NAMES | {r"^model\.projector\.": "mlp_AR."}, extra=UNUSED),
    ),
}
