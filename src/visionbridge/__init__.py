"""Run the vision tower of a vision-language model on its own, and hand its embeddings to any LLM."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from visionbridge.errors import GateError, VisionBridgeError

if TYPE_CHECKING:
    from visionbridge.runtime import Bridge, Encoder, ImageFeatures, Prompt, Video

__version__ = "0.3.0.dev0"
__all__ = ["Bridge", "Encoder", "GateError", "ImageFeatures", "Prompt", "Video", "VisionBridgeError"]

# ONNX Runtime reads this as it is imported, which torch's exporter may do before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    # On use, so that `--help` and `inspect` do not pay for numpy and Pillow.
    if name in __all__:
        return getattr(import_module("visionbridge.runtime"), name)
    raise AttributeError(f"module 'visionbridge' has no attribute {name!r}")
