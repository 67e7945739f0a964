"""Encodes image files into one safetensors file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from visionbridge.bundle.writing import replacing
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.progress import task
from visionbridge.runtime.encoder import Encoder


def encode_to_file(encoder: Encoder, paths: Sequence[Path], out: Path) -> int:
    """One `[tokens, hidden]` tensor for each path, under that path. Returns the number of rows."""
    # `--out *.jpg` is an easy slip, and a bundle's probes are safetensors too.
    if out.exists() and (out.suffix != ".safetensors" or out.resolve().parent == encoder.bundle.folder.resolve()):
        raise VisionBridgeError(f"{out} exists and is not a file of rows, so it is not replaced. Choose another --out.")
    names = [os.fsencode(path).decode("utf-8", "backslashreplace") for path in paths]
    step = 2 if encoder.tower.gpu is None else 64
    features = []
    with replacing(out) as partial:
        with task("Encoding", len(paths)) as advance:
            for start in range(0, len(paths), step):
                features += encoder.encode(paths[start : start + step])
                advance(len(features) - start)
        named = dict(zip(names, features, strict=True))
        metadata = {
            "source": encoder.manifest.source.name,
            "precision": encoder.precision,
            "grids": json.dumps({name: image.grid for name, image in named.items()}),
        }
        try:
            save_file({name: image.embeddings for name, image in named.items()}, partial, metadata)
        except SafetensorError as error:
            raise VisionBridgeError(f"Cannot write {out}: {summary(error)}") from error
    return sum(len(image.embeddings) for image in features)
