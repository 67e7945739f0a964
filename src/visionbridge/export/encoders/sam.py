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


class ByLength(nn.Module):
    """One table, or two with the shorter first. It gives that of the length that is asked for, which may be dynamic."""

    tables: Tensor

    def __init__(self, tables: Sequence[Tensor]) -> None:
        super().__init__()
        self.shorter = len(tables[0])
        self.register_buffer("tables", torch.cat(list(tables)).detach())

    def forward(self, length: int) -> Tensor:
        if self.shorter == len(self.tables):
            return self.tables
        places = torch.arange(length, device=self.tables.device)
        return self.tables.index_select(0, places + (places[-1:] >= self.shorter).long() * self.shorter)


class Sam(nn.Module):
    """From `[batch, 3, edge, edge]` to the neck's output, `[batch, channels, patches down, patches across]`.

    `edges` has one length in pixels, or two. With two, the edge may be a dynamic axis.
    """

    def __init__(self, vision: Any, edges: Sequence[int]) -> None:
        super().__init__()
        self.patches, self.neck = vision.patch_embed.projection, vision.neck
        sides = [edge // self.patches.stride[0] for edge in sorted(set(edges))]
        self.blocks = nn.ModuleList(Block(layer, sides) for layer in vision.layers)
        self.positions = None
        if (own := vision.pos_embed) is not None:
            tables = (own if own.shape[1] == side else vision.interpolate_pos_encoding(side, side) for side in sides)
            self.positions = ByLength([table.flatten(0, 2) for table in tables])

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.patches(pixels).permute(0, 2, 3, 1)
        if self.positions is not None:
            side = hidden.shape[1]
            hidden = hidden + self.positions(side * side).unflatten(0, (side, side))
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
        self.attention = RelativeAttention(own.attn, [self.window] if self.window else sides)

    def forward(self, hidden: Tensor) -> Tensor:
        side = hidden.shape[1]
        qkv, window = self.qkv(self.first_norm(hidden)), self.window or side
        across = (side + window - 1) // window if self.window else 1
        # The model pads the norm's output with zeros and masks nothing, so the padding's keys are the layer's bias.
        if margin := across * window - side:
            qkv = functional.pad(qkv, (0, 0, 0, margin, 0, margin))
        if self.qkv_bias is not None:
            qkv = qkv + self.qkv_bias
        qkv = qkv.reshape(-1, across, window, across, window, qkv.shape[3]).transpose(2, 3).flatten(0, 2)
        attended = self.attention(qkv)
        attended = attended.reshape(-1, across, across, window, window, hidden.shape[3]).transpose(2, 3)
        attended = attended.reshape(-1, side + margin, side + margin, hidden.shape[3])
        hidden = hidden + self.out(attended[:, :side, :side])
        return hidden + self.mlp(self.second_norm(hidden))


class RelativeAttention(nn.Module):
    """From queries, keys and values side by side, `[batch, side, side, 3 * hidden]`, to `[batch, side², hidden]`."""

    def __init__(self, own: Any, sides: Sequence[int]) -> None:
        super().__init__()
        self.heads, self.scale, self.is_relative = own.num_attention_heads, own.scale, own.use_rel_pos
        if not self.is_relative:
            return
        # A head has one width, so the smaller square's biases are padded to the larger's.
        down = max(sides)
        across = down + -(own.rel_pos_h.shape[1] + 2 * down) % _WIDTH_MULTIPLE

        def biases(table: Tensor, width: int) -> ByLength:
            """`[query's row, head width, key's row]`. Attention scales all of a score, and the model not the bias."""
            scaled = (own.get_rel_pos(side, side, table).mT / self.scale for side in sides)
            return ByLength([functional.pad(one, (0, width - one.shape[2])) for one in scaled])

        def one_hot(side: int) -> Tensor:
            rows, columns = torch.eye(side, down).repeat_interleave(side, 0), torch.eye(side, across).repeat(side, 1)
            return torch.cat([rows, columns], dim=1)[:, None]

        self.rows, self.columns = biases(own.rel_pos_h, down), biases(own.rel_pos_w, across)
        self.places = ByLength(list(map(one_hot, sides)))

    def forward(self, qkv: Tensor) -> Tensor:
        side = qkv.shape[1]
        query, key, value = (part.unflatten(2, (self.heads, -1)) for part in qkv.flatten(1, 2).chunk(3, dim=2))
        width = query.shape[3]
        if self.is_relative:
            grid = query.unflatten(1, (side, side))
            by_row = (grid.flatten(2, 3) @ self.rows(side)).unflatten(2, (side, self.heads))
            by_column = (grid.transpose(1, 2).flatten(2, 3) @ self.columns(side)).unflatten(2, (side, self.heads))
            query = torch.cat([query, by_row.flatten(1, 2), by_column.transpose(1, 2).flatten(1, 2)], dim=3)
            places = self.places(side * side).expand(key.shape[0], -1, self.heads, -1)
            # Fused kernels need values as wide as the keys. What is added to them is dropped again.
            key, value = torch.cat([key, places], dim=3), torch.cat([value, places], dim=3)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        attended = functional.scaled_dot_product_attention(query, key, value, scale=self.scale)
        return attended.transpose(1, 2)[..., :width].flatten(2)
