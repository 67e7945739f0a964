"""Reads chosen tensors of a checkpoint. A shard that holds none of them is not downloaded, and may be absent."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from safetensors import safe_open
from transformers import utils
from transformers.modeling_utils import load_state_dict

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError

# In the order in which transformers looks for them.
_FILES = utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME


def weights_file(checkpoint: Checkpoint) -> str | None:
    """The file of weights, or the index of shards, that transformers would read."""
    named = checkpoint.settings().get("transformers_weights")
    return next((name for name in ([named] if named else _FILES) if checkpoint.file(name)), None)


class Tensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.shards = self._find_shards()
        """The file that holds each tensor."""

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        names = list(names)
        tensors: dict[str, torch.Tensor] = {}
        for shard in sorted({self.shards[name] for name in names}):
            with self._open(shard) as lazy:
                tensors |= {name: lazy[name][...] for name in names if self.shards[name] == shard and name in lazy}
        return tensors

    def read_rows(self, name: str, rows: Sequence[int] | None) -> torch.Tensor:
        """With `None`, every row."""
        with self._open(self.shards[name]) as lazy:
            return lazy[name][...] if rows is None else torch.cat([lazy[name][row : row + 1] for row in rows])

    def _find_shards(self) -> dict[str, str]:
        checkpoint = self._checkpoint
        if (name := weights_file(checkpoint)) is None:
            raise VisionBridgeError(f"{checkpoint.location} has no model.safetensors or pytorch_model.bin.")
        if not name.endswith(".index.json"):
            return self._contents(name)
        with checkpoint.reading(name):
            listed = dict(checkpoint.read_json(name)["weight_map"])
        shards: dict[str, str] = {}
        # transformers takes only the shards' names from the index, and lets a later shard override an earlier one.
        for shard in sorted(set(listed.values())):
            contents = {tensor: shard for tensor, home in listed.items() if home == shard}
            if checkpoint.is_folder and shard.endswith(".safetensors"):
                with suppress(VisionBridgeError):  # it is raised again if one of this shard's tensors is needed
                    contents = self._contents(shard)
            shards |= contents
        return shards

    def _contents(self, shard: str) -> dict[str, str]:
        with self._open(shard) as lazy:
            return dict.fromkeys(lazy, shard)

    @contextmanager
    def _open(self, shard: str) -> Iterator[dict[str, Any]]:
        """Each tensor of a shard, as something that is read only when it is sliced."""
        path = self._checkpoint.file(shard)
        if path is None:
            raise VisionBridgeError(
                f"{self._checkpoint.location} lacks {shard}, which its index lists. Copy or download it again."
            )
        with self._checkpoint.reading(shard):
            if shard.endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                yield load_state_dict(path)
