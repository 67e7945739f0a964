"""A few rows of an LLM's embedding table, with any adapter merged. A bundle keeps them to recognise its LLM."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.names import aliases
from visionbridge.checkpoints.tensors import Tensors
from visionbridge.errors import VisionBridgeError

_SAMPLED_ROWS = 16
Table = Callable[[Sequence[int] | None], Tensor]
"""Reads these rows of an embedding table, or with `None` all of them."""


def stored_table(tensors: Tensors, empty: PreTrainedModel, stored_as: Mapping[str, str]) -> Table:
    """`empty` is the model with no weights, and `stored_as` maps its tensors' names to those in the files."""
    names = aliases(empty, empty.get_input_embeddings().weight)
    # A table that is tied to the head may have been saved under either name.
    names.sort(key=lambda name: empty.get_submodule(name.rpartition(".")[0]) is empty.get_output_embeddings())
    stored = next((stored_as[name] for name in names if name in stored_as), None)
    if stored is None or not tensors.read_rows(stored, [0]).is_floating_point():
        raise VisionBridgeError(
            f"The checkpoint lacks the LLM's embedding table, {names[0]}, or has it quantized. "
            "Export from the checkpoint that it was made from."
        )
    return partial(tensors.read_rows, stored)


def loaded_table(model: PreTrainedModel) -> Table:
    weight = model.get_input_embeddings().weight.detach()
    return lambda rows: (weight if rows is None else weight[list(rows)]).cpu()


def merge_and_sample(empty: PreTrainedModel, table: Table, adapter: Adapter | None) -> EmbeddingSample:
    """Merges any adapter into `empty`, a model whose LLM has no weights. All of its table is read only if need be."""
    weight = empty.get_input_embeddings().weight
    ids = _sampled_ids(len(weight))
    if adapter is not None:
        owners = [name.rpartition(".")[0] for name in aliases(empty, weight)]
        if any(adapter.changes(owner) for owner in owners):
            weight = nn.Parameter(table(None).float().clone())
            for owner in owners:
                empty.get_submodule(owner).weight = weight
        adapter.merge(empty)
        if not weight.is_meta:
            table = loaded_table(empty)
    return EmbeddingSample(ids, table(ids.tolist()).float().numpy())


def scale_of(model: PreTrainedModel) -> float:
    return float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))


def _sampled_ids(vocabulary: int) -> np.ndarray:
    # Not from the ends, where untrained special tokens are, and where a fine-tune may add or drop entries.
    return np.unique(np.linspace(vocabulary // 50, vocabulary // 4, _SAMPLED_ROWS).astype(np.int64))
