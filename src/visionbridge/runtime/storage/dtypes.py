"""The dtypes that embeddings can be stored in. They are always float32 again once they are read."""

from typing import Literal, cast, get_args

import numpy as np

from visionbridge.errors import VisionBridgeError, shortened

Dtype = Literal["float32", "float16", "bfloat16"]
_NUMPY = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


def parse_dtype(name: str) -> Dtype:
    name = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(name, name)
    if name not in get_args(Dtype):
        raise VisionBridgeError(f"Unknown dtype {shortened(name)}. Choose from: {', '.join(get_args(Dtype))}.")
    return cast(Dtype, name)


def to_stored(array: np.ndarray, dtype: Dtype) -> tuple[str, np.ndarray]:
    """The dtype's name in safetensors, and an array that has the bytes to store. Only float32 is changed."""
    array = np.ascontiguousarray(array)
    if array.dtype != np.float32 or dtype == "float32":
        return {"float32": "F32", "float64": "F64", "int64": "I64"}[array.dtype.name], array
    if dtype == "bfloat16":  # numpy has none: it is the upper half of a float32, rounded to the nearest even
        bits = array.view(np.uint32)
        return "BF16", ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    if np.isinf(half).any():
        raise VisionBridgeError("The embeddings overflow float16. Ask for bfloat16 or float32.")
    return "F16", half


def from_stored(name: str, shape: list[int], data: bytes) -> np.ndarray:
    array = np.frombuffer(data, _NUMPY[name]).reshape(shape)
    if name == "BF16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if name == "F16" else array
