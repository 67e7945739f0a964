"""Image bytes to LLM-ready rows, with neither torch nor transformers."""

from visionbridge.runtime.building import build_engine
from visionbridge.runtime.encoder import Encoder
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.images import load_image
from visionbridge.runtime.prompts import Prompt

__all__ = ["Encoder", "ImageFeatures", "Prompt", "build_engine", "load_image"]
