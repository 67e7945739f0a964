"""The network parts that families share."""

from visionbridge.export.encoders.transformer import ENCODERS, Layers, Normed, state_indices

__all__ = ["ENCODERS", "Layers", "Normed", "state_indices"]
