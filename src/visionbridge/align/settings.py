"""What a run is asked for, and what it finds."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from visionbridge.errors import VisionBridgeError
from visionbridge.export.projectors import KINDS, Projector

_CLEARLY_WORSE = 1.05


@dataclass(frozen=True, kw_only=True)
class Settings:
    kind: str = "mlp"
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Any of `depth`, `width` and `queries`."""
    feature_layer: int | None = None
    class_token: bool = False
    overrides: Mapping[str, object] = field(default_factory=dict)
    prompt: str = "Describe this image."
    epochs: float = 1
    batch: int = 16
    learning_rate: float = 1e-3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise VisionBridgeError(f"Unknown projector kind {self.kind!r}. Choose from: {', '.join(KINDS)}.")
        if unknown := set(self._arguments()) - set(inspect.signature(KINDS[self.kind]).parameters):
            raise VisionBridgeError(f"A {self.kind} projector has no {min(unknown)}.")
        for name in "epochs", "batch", "learning_rate":
            if not 0 < getattr(self, name) < float("inf"):
                raise VisionBridgeError(f"{name} must be above 0, not {getattr(self, name)}.")

    def _arguments(self) -> dict[str, Any]:
        return {"hidden" if (self.kind, name) == ("mlp", "width") else name: n for name, n in self.sizes.items()}

    def projector(self, vision_dim: int, llm_dim: int) -> Projector:
        return KINDS[self.kind](vision_dim, llm_dim, **self._arguments())


@dataclass(frozen=True)
class Result:
    """Mean losses, in nats for each token of the held-out captions."""

    first_loss: float
    loss: float
    shuffled_loss: float
    """With each caption given another's image."""

    @property
    def uses_image(self) -> bool:
        return self.shuffled_loss > self.loss * _CLEARLY_WORSE
