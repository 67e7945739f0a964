"""Moves arrays between numpy, CuPy and torch. It uses the last two only if the caller has imported them."""

import sys
from typing import Any

import numpy as np

from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import Array


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor | torch.nn.Module)


def _is_cupy(value: Any) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def to_numpy(value: Any) -> np.ndarray:
    if is_torch(value):
        return value.detach().cpu().numpy()
    return value.get() if _is_cupy(value) else np.asarray(value)


def like(array: Array, model: Any) -> Any:
    """`array` in the library and on the device of `model`. Embeddings on a GPU do not pass through the host."""
    if is_torch(model):
        torch = sys.modules["torch"]
        return (torch.from_dlpack(array) if _is_cupy(array) else torch.as_tensor(array)).to(model.device)
    if _is_cupy(model):
        with model.device:
            return sys.modules["cupy"].asarray(array)
    return to_numpy(array)


def embeddings_like(embeddings: Array, model: Any) -> Any:
    """As `like`, and also in the dtype of `model`."""
    embeddings = like(embeddings, model)
    with np.errstate(over="ignore"):
        cast = embeddings.to(model.dtype) if is_torch(embeddings) else embeddings.astype(model.dtype, copy=False)
    if str(model.dtype).removeprefix("torch.") == "float16" and not abs(cast).max() < float("inf"):
        raise VisionBridgeError("The image's embeddings overflow float16. Run the LLM in bfloat16 or float32.")
    return cast


def zeros_like(model: Any, shape: tuple[int, ...]) -> Any:
    return model.new_zeros(shape) if is_torch(model) else np.zeros_like(model, shape=shape)
