"""A few rows of an LLM's embedding table, as any adapter leaves them, by which a bundle knows its LLM."""

from collections.abc import Collection
from typing import Any

import numpy as np

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.tensors import Tensors
from visionbridge.errors import VisionBridgeError

_SAMPLED_ROWS = 16


def sample_stored(tensors: Tensors, empty: Any, taken: Collection[str], adapter: Adapter | None) -> EmbeddingSample:
    """`empty` is the model with no weights, and `taken` the tensors that are its tower's."""
    leaf, ids = _table_name(empty), _sampled_ids(empty.get_input_embeddings().num_embeddings)
    stored = [name for name in tensors.shards if f".{name}".endswith(f".{leaf}.weight") and name not in taken]
    if not stored:
        raise VisionBridgeError(f"The checkpoint lacks the LLM's embedding table, {leaf}.weight.")
    tuned = None if adapter is None else adapter.tuned_table(leaf, lambda: tensors.read(stored[:1])[stored[0]])
    rows = tensors.read_rows(stored[0], ids.tolist()) if tuned is None else tuned[ids.tolist()]
    return EmbeddingSample(ids, rows.float().numpy())


def sample_loaded(model: Any, adapter: Adapter | None) -> EmbeddingSample:
    table = model.get_input_embeddings().weight.detach()
    if adapter is not None and (tuned := adapter.tuned_table(_table_name(model), table.cpu)) is not None:
        table = tuned
    ids = _sampled_ids(len(table))
    return EmbeddingSample(ids, table[ids.tolist()].float().cpu().numpy())


def scale_of(model: Any) -> float:
    return float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))


def _table_name(model: Any) -> str:
    table = model.get_input_embeddings()
    return str(next(name for name, module in model.named_modules() if module is table).rpartition(".")[2])


def _sampled_ids(vocabulary: int) -> np.ndarray:
    # Not from the ends, where untrained special tokens are, and where a fine-tune may add or drop entries.
    return np.unique(np.linspace(vocabulary // 50, vocabulary // 4, _SAMPLED_ROWS).astype(np.int64))
