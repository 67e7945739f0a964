"""Reads chosen tensors of a checkpoint. A shard that holds none of them is neither downloaded nor opened."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError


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
                tensors |= {name: lazy[name][...] for name in names if self.shards[name] == shard}
        return tensors

    def read_rows(self, name: str, rows: Sequence[int]) -> torch.Tensor:
        with self._open(self.shards[name]) as lazy:
            return torch.cat([lazy[name][row : row + 1] for row in rows])

    def _find_shards(self) -> dict[str, str]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            if index := self._checkpoint.file(f"{name}.index.json"):
                with self._checkpoint.reading(index.name):
                    return dict(json.loads(index.read_bytes())["weight_map"])
            if self._checkpoint.file(name):
                with self._open(name) as lazy:
                    return dict.fromkeys(lazy, name)
        raise VisionBridgeError(f"{self._checkpoint.location} has no model.safetensors or pytorch_model.bin.")

    @contextmanager
    def _open(self, shard: str) -> Iterator[dict[str, Any]]:
        """Each tensor of a shard, as something that is read only when it is sliced."""
        path = self._checkpoint.file(shard)
        if path is None:
            raise VisionBridgeError(f"{self._checkpoint.location} lacks {shard}, which its index lists.")
        with self._checkpoint.reading(shard):
            if Path(shard).suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                yield torch.load(path, "cpu", mmap=True, weights_only=True)
