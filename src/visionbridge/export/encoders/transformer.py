"""CLIP's and SigLIP's encoders, as far as the last layer that is used."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.errors import VisionBridgeError

ENCODERS = "clip_vision_model", "siglip_vision_model"


def state_indices(chosen: int | Sequence[int], layers: int) -> list[int]:
    """Hidden state 0 is the first layer's input, and the last one is taken before the encoder's final norm."""
    chosen = [chosen] if isinstance(chosen, int) else list(chosen)
    if not all(-layers - 1 <= index <= layers for index in chosen):
        raise VisionBridgeError(f"The feature layer is {chosen}, but the tower has {layers} layers.")
    return [index % (layers + 1) for index in chosen]


class Layers(nn.Module):
    """From pixels to the chosen hidden states."""

    def __init__(self, vision: PreTrainedModel, chosen: int | Sequence[int] = -1) -> None:
        super().__init__()
        self.chosen = state_indices(chosen, len(vision.encoder.layers))
        self.embeddings = vision.embeddings
        self.norm = getattr(vision, "pre_layrnorm", nn.Identity())
        self.layers = vision.encoder.layers[: max(self.chosen)]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        states = [self.norm(self.embeddings(pixels))]
        for layer in self.layers:
            states.append(layer(states[-1], None))
        return [states[index] for index in self.chosen]


class Normed(Layers):
    """From pixels to the last hidden state, after the final norm and without any pooling head."""

    def __init__(self, vision: PreTrainedModel) -> None:
        super().__init__(vision)
        self.last_norm = vision.post_layernorm

    def forward(self, pixels: Tensor) -> Tensor:  # type: ignore[override]
        return self.last_norm(super().forward(pixels)[0])
