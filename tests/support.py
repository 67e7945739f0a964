"""Tiny models, and PyTorch's answers for them."""

import io

import numpy as np
import torch
from PIL import Image

from visionbridge.bench import random_models
from visionbridge.runtime import load_image
from visionbridge.runtime.drawings import scene

HIDDEN = 48
ENCODER = random_models.encoder_config(width=32, layers=3, heads=2, image=32, patch=8)
MODELS = {
    "idefics3": lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=96),
    "smolvlm": lambda: random_models.idefics3(ENCODER, HIDDEN, shuffle=2, longest_edge=80, family="SmolVLM"),
    "llava-clip": lambda: random_models.llava(ENCODER, HIDDEN),
    "llava-siglip": lambda: random_models.llava(ENCODER, HIDDEN, "siglip", layer=[-1, 1], strategy="full"),
}


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def with_orientation(image, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, format, exif=exif, **options)


def pictures(*sizes):
    return [scene(width, height, 100 + seed) for seed, (width, height) in enumerate(sizes)]


@torch.no_grad()
def reference_rows(model, processor, image):
    """Straight from transformers: none of the export's own reference code is involved."""
    inputs = processor.image_processor(images=[load_image(image)], return_tensors="pt")
    rows = model.get_image_features(**inputs, return_dict=True).pooler_output
    rows = torch.cat(list(rows))
    return rows.reshape(-1, rows.shape[-1]).numpy()


def relative_error(ours, reference):
    assert ours.shape == reference.shape
    return np.linalg.norm(ours - reference) / np.linalg.norm(reference)
