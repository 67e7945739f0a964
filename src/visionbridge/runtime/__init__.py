"""Image bytes to LLM-ready embeddings, with neither torch nor transformers."""

from visionbridge.runtime.backends.gpu.building import build_engine
from visionbridge.runtime.encoder import Encoder
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.documents import load_pages
from visionbridge.runtime.media.images import load_image
from visionbridge.runtime.media.video import load_video
from visionbridge.runtime.media.video.clips import Video
from visionbridge.runtime.prompting.bridge import Bridge
from visionbridge.runtime.prompting.prompts import Prompt
from visionbridge.runtime.storage.files import load_features

__all__ = [
    "Bridge",
    "Encoder",
    "ImageFeatures",
    "Prompt",
    "Video",
    "build_engine",
    "load_features",
    "load_image",
    "load_pages",
    "load_video",
]
