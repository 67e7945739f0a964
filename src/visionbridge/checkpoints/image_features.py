"""Calls the tower of a transformers model, which is the reference for ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

Inputs = Mapping[str, Any]
"""What an image processor returns."""
type Nested = Tensor | Sequence[Nested]
"""Tensors of embeddings, in lists to any depth."""


def image_features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    """The model's own `get_image_features`, with any DeepStack embeddings after the rest."""
    return features_from(model.get_image_features, inputs)


def features_from(method: Callable[..., Any], inputs: Inputs) -> Nested:
    taken = inspect.signature(method).parameters
    output = method(**{name: inputs[name] for name in inputs if name in taken}, return_dict=True)
    return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]


def joined(embeddings: Nested) -> Tensor:
    """All the embeddings as one `[tokens, hidden]`."""
    return (
        embeddings.reshape(-1, embeddings.shape[-1])
        if isinstance(embeddings, Tensor)
        else torch.cat(list(map(joined, embeddings)))
    )
