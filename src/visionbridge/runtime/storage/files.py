"""Embeddings as safetensors: a `[tokens, hidden]` tensor under each image's name, and any others under `NAME/part`."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from visionbridge.bundle.folder import PathLike
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.storage.dtypes import Dtype, from_stored, to_stored

_LARGEST_HEADER = 100_000_000  # the format's own limit
_ENTRY_BYTES = 128


def _tensors(name: str, image: ImageFeatures) -> Iterator[tuple[str, np.ndarray]]:
    yield name, image.embeddings
    if image.timestamps is not None:
        yield f"{name}/timing", np.array([image.duration, image.rate], np.float64)
    if image.tile_tokens:
        yield f"{name}/tile_tokens", np.array([image.tile_tokens], np.int64)
    for part in "deepstack", "kept", "timestamps":
        if (tensor := getattr(image, part)) is not None:
            yield f"{name}/{part}", tensor


class _Header:
    """A safetensors header. The library cannot write a file a tensor at a time, nor without copying each."""

    def __init__(self, metadata: Mapping[str, str], dtype: Dtype) -> None:
        self._metadata, self._dtype, self._size = dict(metadata), dtype, 0
        self._entries: dict[str, Any] = {}
        self._grids: dict[str, tuple[int, int]] = {}

    def add(self, name: str, image: ImageFeatures) -> list[memoryview]:
        self._grids[name], data = image.grid, []
        if image.prompt is not None:
            self._metadata["prompt"] = image.prompt
        for key, tensor in _tensors(name, image):
            kind, stored = to_stored(tensor, self._dtype)
            span = [self._size, self._size + stored.nbytes]
            self._entries[key] = {"dtype": kind, "shape": stored.shape, "data_offsets": span}
            self._size += stored.nbytes
            data.append(stored.data.cast("B"))
        return data

    def to_bytes(self, length: int = 0) -> bytes:
        metadata = self._metadata | {"grids": json.dumps(self._grids)}
        text = json.dumps({"__metadata__": metadata, **self._entries}, separators=(",", ":")).encode()
        assert len(text) <= length or not length
        text = text.ljust(length or len(text) + -len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def file_parts(
    images: Mapping[str, ImageFeatures], metadata: Mapping[str, str], dtype: Dtype = "float32"
) -> list[bytes | memoryview]:
    """A whole file, as its header and views of the images' own memory."""
    header = _Header(metadata, dtype)
    data = [part for name, image in images.items() for part in header.add(name, image)]
    return [header.to_bytes(), *data]


def holds_features(path: Path) -> bool:
    """Whether `encode` or the service wrote this file. A model's weights are safetensors too."""
    return has_metadata(path, "grids")


def has_metadata(path: Path, key: str) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return key in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


class FeatureWriter:
    """Writes images as they come, after room for a header that could hold all of `names`. `parts` counts tensors."""

    def __init__(
        self, stream: BinaryIO, names: Collection[str], parts: int, metadata: Mapping[str, str], dtype: Dtype
    ) -> None:
        self._stream, self._header = stream, _Header(metadata, dtype)
        room = sum(parts * (len(json.dumps(n)) + _ENTRY_BYTES) + len(json.dumps(json.dumps(n))) + 24 for n in names)
        self._room = (room + len(json.dumps(dict(metadata))) + _ENTRY_BYTES) // 8 * 8
        if self._room > _LARGEST_HEADER:
            raise VisionBridgeError(f"One safetensors file cannot list {len(names)} images. Encode them in parts.")
        stream.seek(8 + self._room)

    def add(self, name: str, image: ImageFeatures) -> None:
        self._stream.writelines(self._header.add(name, image))

    def finish(self) -> None:
        self._stream.seek(0)
        self._stream.write(self._header.to_bytes(self._room))


def load_features(source: PathLike | bytes) -> dict[str, ImageFeatures]:
    """Read embeddings back.

    Args:
        source: The path of a file that `visionbridge encode` wrote, or the body of the service's reply.

    Returns:
        Each image's `ImageFeatures` by its name, in the order that they were encoded. They are float32, whatever
        they were stored in.

    Raises:
        VisionBridgeError: It cannot be read, or is some other kind of safetensors file.
    """
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        tensors = {name: from_stored(t["dtype"], t["shape"], t["data"]) for name, t in deserialize(data)}
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        return {
            name: ImageFeatures(
                tensors[name],
                (down, across),
                tensors.get(f"{name}/deepstack"),
                tensors.get(f"{name}/kept"),
                metadata.get("prompt"),
                metadata.get("tower"),
                tensors.get(f"{name}/timestamps"),
                **dict(zip(("duration", "rate"), np.ravel(tensors.get(f"{name}/timing", ())).tolist(), strict=False)),
                tile_tokens=int(tensors.get(f"{name}/tile_tokens", [0])[0]),
            )
            for name, (down, across) in json.loads(metadata["grids"]).items()
        }
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        name = "the reply" if isinstance(source, bytes) else source
        raise VisionBridgeError(f"Cannot read {name} as images' embeddings: {summary(error)}") from error
