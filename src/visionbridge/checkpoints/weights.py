"""Reads a file of weights that is not part of a transformers checkpoint. No code in it is ever run."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from visionbridge.errors import VisionBridgeError, summary


def _is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(9)[8:] == b"{"
    except OSError as error:
        raise VisionBridgeError(f"Cannot read {path}: {error.strerror}.") from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """A training checkpoint's `model` or `state_dict` entry is taken, and its optimizer left."""
    plain = _is_safetensors(path)
    try:
        found = load_file(path) if plain else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise VisionBridgeError(
            f"Cannot read {path}: it is neither safetensors nor a pickle of tensors alone, and code in it is never "
            "run. Save the module's state_dict(), with PyTorch 1.6 or later."
        ) from error
    except Exception as error:  # each format has its own
        raise VisionBridgeError(f"Cannot read {path}: {summary(error)}") from error
    for name in "model", "state_dict":
        if isinstance(found, Mapping) and isinstance(found.get(name), Mapping):
            found = found[name]
    if not isinstance(found, Mapping) or not all(isinstance(value, Tensor) for value in found.values()):
        raise VisionBridgeError(f"{path} does not hold tensors by name. Save the module's state_dict().")
    if broken := [name for name, tensor in found.items() if not tensor.float().isfinite().all()]:
        raise VisionBridgeError(f"The weight {broken[0]} in {path} holds NaN or infinity.")
    return dict(found)


def read_metadata(path: Path) -> dict[str, str]:
    if not _is_safetensors(path):
        return {}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except Exception as error:
        raise VisionBridgeError(f"Cannot read {path}: {summary(error)}") from error
