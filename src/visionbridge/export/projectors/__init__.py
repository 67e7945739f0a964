"""Projectors from a vision encoder's width to an LLM's: `[batch, tokens, vision_dim]` to `[batch, tokens, llm_dim]`."""

from visionbridge.export.projectors.files import load_projector, save_projector
from visionbridge.export.projectors.kinds import KINDS, MLP, Linear, Perceiver, Projector, QFormer

__all__ = ["KINDS", "MLP", "Linear", "Perceiver", "Projector", "QFormer", "load_projector", "save_projector"]
