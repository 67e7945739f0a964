"""What Gemma 3n makes from a prompt's ids, and leaves undone when it is given embeddings.

The tokens that close an image or a sound are not looked up in its embedding table: that modality's projector embeds
them. And each of its layers reads another embedding of every token.
"""

from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.errors import VisionBridgeError

UNUSED_MODULES = "vision_tower", "audio_tower"
"""The base model's parts that its LLM does without. The projector is not one of them."""


class _ProjectedTokens(nn.Module):
    """All that the LLM needs of a projector: the embeddings of its own few tokens."""

    table: Tensor

    @torch.no_grad()
    def __init__(self, projector: Any) -> None:
        super().__init__()
        self.vocab_offset, self.vocab_size = projector.vocab_offset, projector.vocab_size
        ids = torch.arange(self.vocab_size, device=projector.embedding.weight.device) + self.vocab_offset
        self.register_buffer("table", projector(input_ids=ids), persistent=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.table[input_ids - self.vocab_offset]


def drop_projector(model: Any) -> None:
    model.base_model.embed_vision = _ProjectedTokens(model.base_model.embed_vision)


def with_projected_tokens(model: Any, ids: Tensor, embeddings: Tensor, placeholder_id: int) -> Tensor:
    if getattr(model.base_model, "embed_vision", None) is None:
        raise VisionBridgeError(
            f"Gemma 3n's projector embeds the token that ends an image, and a {type(model).__name__} has none. "
            "Use the whole model's checkpoint."
        )
    for projector in model.base_model.embed_vision, model.base_model.embed_audio:
        first = projector.vocab_offset
        own = (ids >= first) & (ids < first + projector.vocab_size) & (ids != placeholder_id)
        embeddings = embeddings.index_put((own,), projector(input_ids=ids[own]).to(embeddings))
    return embeddings


def per_layer_inputs(model: Any, ids: Tensor) -> Tensor:
    """`[batch, length, layers, width]`."""
    in_table = (ids >= 0) & (ids < model.config.get_text_config().vocab_size_per_layer_input)
    return model.get_decoder().get_per_layer_inputs(ids * in_table)
