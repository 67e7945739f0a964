"""Trains a projector between a frozen vision encoder and a frozen LLM, from images and captions."""

from visionbridge.environment import require

require("align", "export", "align")

from visionbridge.align.run import align_projector  # noqa: E402
from visionbridge.align.settings import Result, Settings  # noqa: E402

__all__ = ["Result", "Settings", "align_projector"]
