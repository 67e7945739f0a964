"""Reads chosen tensors of a checkpoint. A shard that holds none of them is not downloaded, and may be absent."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import utils
from transformers.modeling_utils import load_state_dict

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError

# In the order in which transformers looks for them.
_FILES = utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME


class Place(NamedTuple):
    """Where a tensor is stored."""

    checkpoint: Checkpoint
    shard: str
    name: str
    cut: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Takes it out of the stored tensor, if it is only a part of that."""


class Tensors:
    """A checkpoint's tensors, under names that transformers takes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.shards = checkpoint.places(places_in(checkpoint))
        """Where each tensor is."""

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return read_tensors({name: self.shards[name] for name in names})

    def read_rows(self, name: str, rows: Sequence[int] | None) -> torch.Tensor:
        """With `None`, every row."""
        place = self.shards[name]
        with _open(place.checkpoint, place.shard) as lazy:
            tensor = lazy[place.name] if place.cut is None else place.cut(lazy[place.name][...])
            return tensor[...] if rows is None else torch.cat([tensor[row : row + 1] for row in rows])


def weights_file(checkpoint: Checkpoint) -> str | None:
    """The file of weights, or the index of shards, that transformers would read."""
    named = checkpoint.settings().get("transformers_weights")
    return next((name for name in ([named] if named else _FILES) if checkpoint.file(name)), None)


def places_in(checkpoint: Checkpoint) -> dict[str, Place]:
    """By the names in its files."""
    return {name: Place(checkpoint, shard, name) for name, shard in _find_shards(checkpoint).items()}


def read_tensors(places: Mapping[str, Place]) -> dict[str, torch.Tensor]:
    """One that an index lists and its shard lacks is left out."""
    tensors = {}
    for file, checkpoint in {_file_of(place): place.checkpoint for place in places.values()}.items():
        with _open(checkpoint, file[1]) as lazy:
            for name, place in places.items():
                if _file_of(place) == file and place.name in lazy:
                    whole = lazy[place.name][...]
                    tensors[name] = whole if place.cut is None else place.cut(whole)
    return tensors


def _file_of(place: Place) -> tuple[str, str]:
    return place.checkpoint.location, place.shard


def _find_shards(checkpoint: Checkpoint) -> dict[str, str]:
    if (name := weights_file(checkpoint)) is None:
        raise VisionBridgeError(f"{checkpoint.location} has no model.safetensors or pytorch_model.bin.")
    if not name.endswith(".index.json"):
        return _contents(checkpoint, name)
    with checkpoint.reading(name):
        listed = dict(checkpoint.read_json(name)["weight_map"])
    shards: dict[str, str] = {}
    # transformers takes only the shards' names from the index, and lets a later shard override an earlier one.
    for shard in sorted(set(listed.values())):
        contents = {tensor: shard for tensor, home in listed.items() if home == shard}
        if checkpoint.is_folder and shard.endswith(".safetensors"):
            with suppress(VisionBridgeError):  # it is raised again if one of this shard's tensors is needed
                contents = _contents(checkpoint, shard)
        shards |= contents
    return shards


def _contents(checkpoint: Checkpoint, shard: str) -> dict[str, str]:
    with _open(checkpoint, shard) as lazy:
        return dict.fromkeys(lazy, shard)


@contextmanager
def _open(checkpoint: Checkpoint, shard: str) -> Iterator[dict[str, Any]]:
    """Each tensor of a shard, as something that is read only when it is sliced."""
    if (path := checkpoint.file(shard)) is None:
        raise VisionBridgeError(
            f"{checkpoint.location} lacks {shard}, which its index lists. Copy or download it again."
        )
    with checkpoint.reading(shard):
        if shard.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        else:
            yield load_state_dict(path)
