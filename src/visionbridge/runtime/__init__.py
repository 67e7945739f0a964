"""Image bytes to LLM-ready rows, with neither torch nor transformers."""

from visionbridge.runtime.bridge import Bridge
from visionbridge.runtime.building import build_engine
from visionbridge.runtime.encoder import Encoder
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.images import load_image
from visionbridge.runtime.prompts import Prompt
from visionbridge.runtime.storage import load_features

__all__ = ["Bridge", "Encoder", "ImageFeatures", "Prompt", "build_engine", "load_features", "load_image"]
