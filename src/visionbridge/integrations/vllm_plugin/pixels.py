"""From the pixel values that vLLM's processor made back to the 8-bit levels that a bundle's tower takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from visionbridge.checkpoints.normalization import Normalization


@dataclass(frozen=True)
class PixelFormat:
    normalization: Normalization
    """That of the checkpoint's image processor."""
    is_normalized: bool
    """False if vLLM leaves normalizing to the tower (`mm_device_do_normalize`), and so passes levels already."""
    channel_run: Callable[[Sequence[int]], int]
    rounded_values: Callable[[Tensor], Tensor] | None = None
    """Both as in `Family`."""

    def levels(self, values: Tensor) -> Tensor:
        """uint8, in the same layout and on the same device.

        It is exact but for bfloat16, which cannot tell apart some of the brightest levels under CLIP's normalization.
        """
        if not self.is_normalized:
            return values.to(torch.uint8)
        channels, scale, shift = self._by_channel(values)
        return ((channels - shift) / scale).round().clamp(0, 255).to(torch.uint8).reshape(values.shape)

    def normalized(self, levels: Tensor) -> Tensor:
        """float32, in the same layout."""
        if self.rounded_values:
            return self.rounded_values(levels)
        channels, scale, shift = self._by_channel(levels)
        return (channels * scale + shift).reshape(levels.shape)

    def describes(self, values: Tensor) -> bool:
        """Whether these values were made from 8-bit levels in this format, within the rounding of their dtype.

        A zero may be padding, which is added after normalizing.
        """
        levels = self.levels(values)
        expected = self.normalized(levels) if self.is_normalized else levels.float()
        rounding = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
        return bool((torch.isclose(values.float(), expected, rounding, 1e-5) | (values == 0)).all())

    def _by_channel(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, shift = (
            torch.from_numpy(factors).to(values.device)[:, None]
            for factors in (self.normalization.scale, self.normalization.shift)
        )
        return values.reshape(-1, 3, self.channel_run(values.shape)).float(), scale, shift
