"""Checkpoints in their authors' own layouts, read as if they were in transformers'. None of their code is run."""

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.originals.base import Original
from visionbridge.checkpoints.originals.internvl import InternVL
from visionbridge.checkpoints.originals.llava import Llava

__all__ = ["Original", "converted"]


def converted(checkpoint: Checkpoint, encoder: Checkpoint | None = None) -> Checkpoint:
    """The checkpoint as an `Original` if it is in such a layout, or else itself.

    `encoder` stands in for a vision encoder that the checkpoint names and does not hold.
    """
    if isinstance(checkpoint, Original):
        return checkpoint
    saved = checkpoint.settings()
    if saved.get("model_type") == "internvl_chat":
        return InternVL(checkpoint.location, checkpoint.revision)
    if "mm_vision_tower" in saved and "vision_config" not in saved:
        return Llava(checkpoint.location, checkpoint.revision, given_encoder=encoder)
    return checkpoint
