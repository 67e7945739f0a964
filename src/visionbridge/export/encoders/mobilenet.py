"""timm's MobileNet-V5, in a form that can be fused and quantized.

Nearly all of its arithmetic is in convolutions of 1 x 1, which become linear layers. Those and its norms work with the
channels last, and the runtimes cancel the transposes between them.
"""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from visionbridge.export.encoders.merged_patches import linear


class ChannelsLast(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class MultiQueryAttention(nn.Module):
    """All heads share their keys and values. The fused kernels need each head to have its own copy."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = own.query, own.key, own.value, own.output
        self.heads = own.num_heads

    def forward(self, features: Tensor) -> Tensor:
        maps = [layer(features).permute(0, 2, 3, 1) for layer in (self.query, self.key, self.value)]
        batch, rows, columns, _ = maps[0].shape
        query = maps[0].reshape(batch, rows * columns, self.heads, -1).transpose(1, 2)
        key, value = (x.flatten(1, 2)[:, None].expand(-1, self.heads, -1, -1) for x in maps[1:])
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return self.output(attended.reshape(batch, rows, columns, -1).permute(0, 3, 1, 2))


def rewritten(encoder: Any) -> nn.Module:
    """A module that gives what `encoder` does, and shares its weights."""
    ours = copy.deepcopy(encoder, {id(weight): weight for weight in encoder.parameters()})
    for name, part in reversed(list(ours.named_modules())):  # each part before the one that holds it
        if (replacement := _replacement(part)) is not None:
            ours.set_submodule(name, replacement)
    blocks = (f"blocks.{name}" for name, _ in encoder.blocks.named_modules() if name.count(".") == 1)
    for name in "conv_stem", *blocks, "msfa":
        ours.get_submodule(name).stands_for = [encoder.get_submodule(name)]
    return ours


def _replacement(part: Any) -> nn.Module | None:
    kind = type(part).__name__
    if kind == "MultiQueryAttention2d":
        return MultiQueryAttention(part)
    if kind in ("RmsNorm2d", "RmsNormAct2d"):
        norm = nn.RMSNorm(part.normalized_shape, part.eps)
        norm.weight = part.weight
        return ChannelsLast(norm, getattr(part, "act", nn.Identity()))
    if isinstance(part, nn.Conv2d) and part.kernel_size == part.stride == (1, 1) and part.groups == 1:
        return ChannelsLast(linear(part.weight.flatten(1), part.bias))
    return None
