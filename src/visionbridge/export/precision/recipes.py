"""For one group of linear layers: the exact change of basis, and the step, that lose least to 8 bits."""

from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import onnx_ir as ir

from visionbridge.export.precision.calibration import Activations

_BLOCK = 64  # whose rotation is exact in FP16
# How much of the channels' unevenness moves from the activations into the weights.
_STRENGTHS = 0.2, 0.35, 0.5, 0.65, 0.8
# FP8's range is this many times the largest value that calibration saw.
_FP8_HEADROOM = 2.0


@dataclass(frozen=True)
class Format:
    dtype: ir.DataType
    largest: float

    def round(self, values: np.ndarray) -> np.ndarray:
        clipped = np.clip(values, -self.largest, self.largest)
        return (np.rint(clipped) if self.dtype.is_integer() else clipped).astype(self.dtype.numpy())

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        """Steps that are exact in FP16, are never zero, and clip nothing up to `peaks`."""
        return np.nextafter((peaks / self.largest).astype(np.float16), np.float16(np.inf)).astype(np.float32)


FORMATS = {"int8": Format(ir.DataType.INT8, 127), "fp8": Format(ir.DataType.FLOAT8E4M3FN, 448)}


@dataclass(frozen=True)
class Recipe:
    """The layers read `rotate((x - shift) / scale)`, rounded to multiples of `step`."""

    shift: np.ndarray
    scale: np.ndarray
    block: int
    """How many neighbouring channels are rotated together, or 0."""
    step: float | None = None
    """None for a step of each token's own, which its largest value sets."""

    def inputs(self, values: np.ndarray) -> np.ndarray:
        return self.directions(values - self.shift)

    def directions(self, values: np.ndarray) -> np.ndarray:
        """As `inputs`, without the shift."""
        return self._rotate(values / self.scale)

    def weights(self, weight: np.ndarray) -> np.ndarray:
        """`[inputs, outputs]`, so that the product is unchanged but for `shift @ weight`."""
        return self._rotate(weight.T * self.scale).T

    def moments(self, seen: Activations) -> np.ndarray | None:
        """The mean outer product of `inputs`."""
        moments = seen.moments(self.shift)
        return None if moments is None else self._rotate(self._rotate(moments / self.scale).T / self.scale)

    def _rotate(self, values: np.ndarray) -> np.ndarray:
        return (values.reshape(-1, self.block) @ rotation(self.block)).reshape(values.shape) if self.block else values


@cache
def rotation(size: int) -> np.ndarray:
    """An orthogonal matrix that spreads each channel over all: Hadamard's for a power of two, or else Hartley's."""
    if size.bit_count() == 1:
        signs: np.ndarray = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1), np.ones((1, 1)))
        return (signs / size**0.5).astype(np.float32)
    angles = np.outer(np.arange(size), np.arange(size)) * (2 * np.pi / size)
    return ((np.cos(angles) + np.sin(angles)) / size**0.5).astype(np.float32)


def choose_recipe(seen: Activations, weight: np.ndarray, format: Format, block: int = _BLOCK) -> Recipe:
    """`weight` is the group's weights side by side, `[inputs, outputs]`. A rotation may mix `block` channels."""
    typical = seen.typical
    mean, spread = typical.mean(0), _floored(typical.std(0))
    if not format.dtype.is_integer():
        # Floating point has the same relative error at any size, so evening out channels or tokens gains it nothing.
        return Recipe(np.zeros_like(mean), np.ones_like(mean), 0, float(format.steps(seen.peak * _FP8_HEADROOM)))

    def noise(recipe: Recipe) -> float:
        """The estimated noise that rounding adds, in proportion to the square of the step."""
        inputs, weights = recipe.inputs(typical), recipe.weights(weight)
        from_inputs = np.square(np.abs(inputs).max(1) / format.largest).mean() * np.square(weights).sum()
        from_weights = np.square(inputs).mean(0).sum() * np.square(format.steps(np.abs(weights).max(0))).sum()
        return float(from_inputs + from_weights)

    importance = _floored(np.sqrt(np.square(weight).mean(1)))
    scales = [spread**strength / importance ** (1 - strength) for strength in _STRENGTHS]
    blocks = (0,) if len(weight) % block else (0, block)
    return min((Recipe(mean, scale / np.median(scale), size) for size in blocks for scale in scales), key=noise)


def _floored(sizes: np.ndarray) -> np.ndarray:
    """A channel that was near zero in calibration may not be on the next image, so its magnification is bounded."""
    return np.maximum(sizes, max(float(np.median(sizes)) / 4, float(sizes.max()) / 1e3, 1e-12))
