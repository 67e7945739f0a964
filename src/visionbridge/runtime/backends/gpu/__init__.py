"""The path that stays on an NVIDIA GPU: decoding, resizing, the tower and its embeddings. It is built on CuPy."""

from typing import Any

DeviceArray = Any
"""A `cupy.ndarray`. CuPy makes its classes in Cython, so a type checker cannot see them."""
