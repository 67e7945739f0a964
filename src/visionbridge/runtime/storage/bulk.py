"""Encodes images and pages into one safetensors file, in memory that does not grow with their embeddings."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.writing import refuse_other_kind, replacing
from visionbridge.errors import BackendError, BudgetError, VisionBridgeError
from visionbridge.progress import task
from visionbridge.runtime.batching import windows
from visionbridge.runtime.encoder import Encoder
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.media.video.clips import with_frames
from visionbridge.runtime.requests import ImageRequest, Options, geometry_of
from visionbridge.runtime.storage.dtypes import Dtype
from visionbridge.runtime.storage.files import FeatureWriter, holds_features
from visionbridge.runtime.video_requests import Request, read_request

# In one call: enough to fill a backend, and on a CPU few enough that progress shows.
_CPU_TOKENS, _GPU_TOKENS, _MOST_IMAGES, _MOST_BYTES = 2048, 32768, 64, 256 * 2**20


class NothingReadError(VisionBridgeError):
    def __init__(self, out: Path, skipped: dict[str, str]) -> None:
        super().__init__(f"No image could be read, so {out} was not written. {next(iter(skipped.values()), '')}")
        self.skipped = skipped


def name_of(path: Path) -> str:
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def file_metadata(encoder: Encoder) -> dict[str, str]:
    manifest = encoder.manifest
    return {"source": manifest.source.name, "precision": encoder.precision, "tower": tower_id(manifest)}


def usual_tokens(encoder: Encoder) -> int:
    """How many tokens to encode in one call."""
    return _CPU_TOKENS if encoder.gpu is None else _GPU_TOKENS


def encode_to_file(
    encoder: Encoder,
    paths: Mapping[str, Path | Page],
    out: Path,
    options: Options,
    skip_unreadable: bool = False,
    notes: Mapping[str, str] | None = None,
    dtype: Dtype = "float32",
    frames: Mapping[str, float] | None = None,
) -> tuple[int, dict[str, str]]:
    """Write each path's embeddings under its name. Returns their number, and the cause for each skipped name.

    `frames` has the settings of `Video`, for each path that is one.
    """
    refuse_other_kind(out, "a file of embeddings", holds_features)
    metadata = (
        file_metadata(encoder) | dict(notes or {}) | ({} if options.prompt is None else {"prompt": options.prompt})
    )
    total, skipped = 0, {}
    with replacing(out) as partial, partial.open("wb") as stream, task("Encoding", len(paths)) as advance:
        parts = (
            1 + bool(encoder.manifest.deepstack) + (options.reduction == "select") + 2 * bool(encoder.manifest.video)
        )
        parts += geometry_of(encoder.manifest).has_views
        writer = FeatureWriter(stream, paths, parts, metadata, dtype)
        for name, result in _encoded(encoder, paths, options, frames or {}):
            if isinstance(result, ImageFeatures):
                writer.add(name, result)
                total += len(result.embeddings)
            elif skip_unreadable and _is_unreadable(result):
                skipped[name] = str(result)
            else:
                raise result
            advance(1)
        if not total:
            raise NothingReadError(out, skipped)
        writer.finish()
    return total, skipped


def _is_unreadable(error: Exception) -> bool:
    return isinstance(error, VisionBridgeError) and not isinstance(error, BackendError | BudgetError)


def _encoded(
    encoder: Encoder, paths: Mapping[str, Path | Page], options: Options, frames: Mapping[str, Any]
) -> Iterator[tuple[str, ImageFeatures | Exception]]:
    def read(name: str) -> tuple[str, Request | VisionBridgeError, float]:
        try:
            request = read_request(with_frames(paths[name], frames), name, encoder.manifest, options)
            share = max(request.tokens() / usual_tokens(encoder), 1 / _MOST_IMAGES, _held_bytes(request) / _MOST_BYTES)
            return name, request, share
        except VisionBridgeError as error:
            return name, error, 1 / _MOST_IMAGES

    for window in windows(map(read, paths), lambda item: item[2], 1):
        yield from ((name, request) for name, request, _ in window if isinstance(request, Exception))
        requests = {name: [request] for name, request, _ in window if not isinstance(request, Exception)}
        for name, result in zip(requests, encoder.run_each(list(requests.values())), strict=True):
            yield name, result[0] if isinstance(result, list) else result
        del window, requests  # or they would be held while the next are read


def _held_bytes(request: Request) -> int:
    if not isinstance(request, ImageRequest):
        return _MOST_BYTES
    content = request.source.content
    return len(content) if isinstance(content, bytes) else request.source.header().memory
