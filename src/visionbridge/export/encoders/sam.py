"""SAM's image encoder, which GOT-OCR2 and DeepSeek-OCR use: attention in windows, and in a few layers over the image.

SAM adds a bias to each attention score, which depends on the query and on how many rows and columns away the key is.
As a tensor, that would be 805 MB for one layer and one 1024 x 1024 image. Here each query is instead extended by its
bias for every row and column, and each key by its own row and column as one-hot vectors. Their product is the same
score, and attention stays one fused operator with no mask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionbridge.export.encoders.merged_patches import linear

_WIDTH_MULTIPLE = 16  # of a head, for TensorRT's fused kernels


class Sam(nn.Module):
    """From `[batch, 3, edge, edge]` to the neck's output, `[batch, channels, patches down, patches across]`.

    Each call must have one of the `edges`, in pixels, as a fixed length. They share the weights.
    """

    def __init__(self, vision: Any, edges: Sequence[int]) -> None:
        super().__init__()
        self.patches, self.neck = vision.patch_embed.projection, vision.neck
        sides = [edge // self.patches.stride[0] for edge in edges]
        self.blocks = nn.ModuleList(Block(layer, sides) for layer in vision.layers)
        for side in sides:
            positions = vision.pos_embed
            if positions is not None and positions.shape[1] != side:
                positions = vision.interpolate_pos_encoding(side, side)
            self.register_buffer(f"positions_{side}", None if positions is None else positions.detach().contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.patches(pixels).permute(0, 2, 3, 1)
        if (positions := getattr(self, f"positions_{hidden.shape[1]}")) is not None:
            hidden = hidden + positions
        for block in self.blocks:
            hidden = block(hidden)
        return self.neck(hidden)


class Block(nn.Module):
    """Over `[batch, side, side, hidden]`."""

    def __init__(self, own: Any, sides: Sequence[int]) -> None:
        super().__init__()
        self.stands_for, self.window = [own], own.window_size
        self.first_norm, self.second_norm, self.mlp, self.out = own.layer_norm1, own.layer_norm2, own.mlp, own.attn.proj
        self.qkv, self.qkv_bias = linear(own.attn.qkv.weight, None), own.attn.qkv.bias
        squares = [self.window] if self.window else sides
        self.attentions = nn.ModuleDict({str(side): RelativeAttention(own.attn, side) for side in squares})

    def forward(self, hidden: Tensor) -> Tensor:
        side = hidden.shape[1]
        qkv, window = self.qkv(self.first_norm(hidden)), self.window or side
        across = -(-side // window)
        # The model pads the norm's output with zeros and masks nothing, so the padding's keys are the layer's bias.
        if margin := across * window - side:
            qkv = functional.pad(qkv, (0, 0, 0, margin, 0, margin))
        if self.qkv_bias is not None:
            qkv = qkv + self.qkv_bias
        qkv = qkv.reshape(-1, across, window, across, window, qkv.shape[3]).transpose(2, 3).flatten(0, 2)
        attended = self.attentions[str(window)](qkv)
        attended = attended.reshape(-1, across, across, window, window, hidden.shape[3]).transpose(2, 3)
        attended = attended.reshape(-1, side + margin, side + margin, hidden.shape[3])
        hidden = hidden + self.out(attended[:, :side, :side])
        return hidden + self.mlp(self.second_norm(hidden))


class RelativeAttention(nn.Module):
    """From queries, keys and values side by side, `[batch, side, side, 3 * hidden]`, to `[batch, side², hidden]`."""

    rows: Tensor
    columns: Tensor
    places: Tensor

    def __init__(self, own: Any, side: int) -> None:
        super().__init__()
        self.heads, self.scale, self.is_relative = own.num_attention_heads, own.scale, own.use_rel_pos
        if not self.is_relative:
            return
        spare = -(own.rel_pos_h.shape[1] + 2 * side) % _WIDTH_MULTIPLE
        # `[query's row, head width, key's row]`. The attention scales all of a score, and the model not the bias.
        rows, columns = (own.get_rel_pos(side, side, table).detach().mT for table in (own.rel_pos_h, own.rel_pos_w))
        self.register_buffer("rows", (rows / self.scale).contiguous())
        self.register_buffer("columns", functional.pad(columns / self.scale, (0, spare)).contiguous())
        one_hot = torch.eye(side).repeat_interleave(side, 0), torch.eye(side, side + spare).repeat(side, 1)
        self.register_buffer("places", torch.cat(one_hot, dim=1)[:, None])

    def forward(self, qkv: Tensor) -> Tensor:
        side = qkv.shape[1]
        query, key, value = (part.unflatten(2, (self.heads, -1)) for part in qkv.flatten(1, 2).chunk(3, dim=2))
        width = query.shape[3]
        if self.is_relative:
            grid = query.unflatten(1, (side, side))
            by_row = (grid.flatten(2, 3) @ self.rows).unflatten(2, (side, self.heads))
            by_column = (grid.transpose(1, 2).flatten(2, 3) @ self.columns).unflatten(2, (side, self.heads))
            query = torch.cat([query, by_row.flatten(1, 2), by_column.transpose(1, 2).flatten(1, 2)], dim=3)
            places = self.places.expand(key.shape[0], -1, self.heads, -1)
            # Fused kernels need values as wide as the keys. What is added to them is dropped again.
            key, value = torch.cat([key, places], dim=3), torch.cat([value, places], dim=3)
        parts = (part.transpose(1, 2) for part in (query, key, value))
        attended = functional.scaled_dot_product_attention(*parts, scale=self.scale)
        return attended.transpose(1, 2)[..., :width].flatten(2)
