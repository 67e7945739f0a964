"""Parts for the bodies of native-resolution families, which take `[batch, tokens, height, width, 3]` merged patches.

A merged patch is the square of patches, such as 2 x 2, that the projector makes one token of. Its patches are kept next
to each other in the sequence.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionbridge.errors import VisionBridgeError

_CUBIC = -0.75  # the slope in PyTorch's bicubic kernel


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias is not None)
    layer.weight = nn.Parameter(weight.detach().contiguous())
    layer.bias = None if bias is None else nn.Parameter(bias.detach())  # type: ignore[assignment]
    return layer


def linear_over_squares(convolution: Any) -> nn.Linear:
    """A convolution whose stride is its size, for inputs that have each square's places side by side."""
    return linear(convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias)


def patches_of(pixels: Tensor, patch: int) -> Tensor:
    """`[batch, patches, patch * patch * 3]`."""
    merge = pixels.shape[2] // patch
    split = pixels.flatten(0, 1).reshape(-1, merge, patch, merge, patch * 3).transpose(2, 3)
    return split.reshape(pixels.shape[0], pixels.shape[1] * merge**2, patch * patch * 3)


def patch_positions(positions: Tensor, merge: int) -> Tensor:
    """From each merged patch's row and column, `[tokens, 2]`, to each patch's."""
    within = torch.tensor([[row, column] for row in range(merge) for column in range(merge)], device=positions.device)
    return (positions[:, None] * merge + within.to(positions.dtype)).reshape(-1, 2)


def merged(hidden: Tensor, patches: int) -> Tensor:
    """Each merged patch's patches side by side."""
    return hidden.reshape(hidden.shape[0], -1, hidden.shape[2] * patches)


class PatchEmbedding(nn.Module):
    """A model's patch convolution as a matrix product.

    A convolution over time sees a still image in every frame. So with `frames` of 1, its weights are summed over time.
    """

    def __init__(self, own: nn.Module, convolution: Any, edge: int, frames: int = 1) -> None:
        super().__init__()
        weight = convolution.weight if convolution.weight.ndim == 5 else convolution.weight[:, :, None]
        weight = weight.sum(2, keepdim=True) if frames == 1 else weight
        self.patch, self.frames, self.stands_for = weight.shape[-1], frames, [own]
        if edge % self.patch:
            raise VisionBridgeError(
                f"The processor's merged patches of {edge} pixels are not whole patches of {self.patch}."
            )
        self.product = linear(weight.permute(0, 2, 3, 4, 1).flatten(1), convolution.bias)

    def forward(self, pixels: Tensor, tokens: int | None = None) -> Tensor:
        """For pairs, the first and the last `tokens` merged patches are the two frames. An image is both of them."""
        patches = patches_of(pixels, self.patch)
        if self.frames > 1 and tokens is not None:
            first = torch.arange(tokens * (pixels.shape[2] // self.patch) ** 2, device=pixels.device)
            both = torch.stack([first, first + (patches.shape[1] - first.shape[0])], dim=1)
            patches = patches.index_select(1, both.flatten()).reshape(patches.shape[0], first.shape[0], -1)
        return self.product(patches)


class PositionTable(nn.Module):
    """A learned square of position embeddings, `[side * side, hidden]`, stretched over a picture.

    Each patch reads only its 4 or 16 neighbours in the table, once for the whole batch.
    """

    def __init__(self, table: Tensor, mode: str, align_corners: bool = False) -> None:
        super().__init__()
        if mode not in ("bilinear", "bicubic"):
            raise VisionBridgeError(f"A table of positions with {mode!r} interpolation is not supported.")
        self.table = nn.Embedding.from_pretrained(table.detach().contiguous())
        self.side, self.mode, self.align_corners = math.isqrt(len(table)), mode, align_corners

    def forward(self, hidden: Tensor, patches: Tensor) -> Tensor:
        """Adds them to `hidden`. `patches` has each one's row and column, and ends with the picture's last."""
        patches = patches.float()
        if self.align_corners:
            places = patches * (self.side - 1) / patches[-1].clamp(min=1)
        else:
            places = (patches + 0.5) * self.side / (patches[-1] + 1) - 0.5
        before = places.floor()
        neighbours = [
            ((before + step).clamp(0, self.side - 1).int(), weight) for step, weight in self._weights(places - before)
        ]
        rows = [(index[:, 0] * self.side, weight[:, :1]) for index, weight in neighbours]
        columns = [(index[:, 1], weight[:, 1:]) for index, weight in neighbours]
        first, *rest = (self.table(row + column) * (down * across) for row, down in rows for column, across in columns)
        return hidden + sum(rest, first).to(hidden.dtype)

    def _weights(self, past: Tensor) -> list[tuple[int, Tensor]]:
        """Each neighbour's offset and weight along an axis, for a place that is `past` the one at offset 0."""
        short = 1 - past
        if self.mode == "bilinear":
            return [(0, short), (1, past)]
        near = [((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1 for distance in (past, short)]
        far = _CUBIC * past * short
        return [(-1, far * short), (0, near[0]), (1, near[1]), (2, far * past)]


def rotary_module(vision: nn.Module) -> nn.Module:
    """The tower's rotary embedding, whose name depends on transformers' version."""
    return next(child for child in vision.children() if hasattr(child, "inv_freq"))


def rotary_tables(rotary: nn.Module, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines, `[batch, patches, head / 2]`."""
    cos, sin = (t[None, :, : t.shape[-1] // 2].expand(hidden.shape[0], -1, -1) for t in rotary(hidden, positions))
    return cos.to(hidden.dtype), sin.to(hidden.dtype)


class Windows(NamedTuple):
    members: Tensor
    """`[windows, size]`: each window's merged patches. Places beyond the picture's edge hold 0, and are masked."""
    slots: Tensor
    mask: Tensor
    """`[batch * windows, 1, patches, patches]`, for one window's patches."""

    @classmethod
    def of(cls, members: Tensor, slots: Tensor, batch: int, patches: int) -> "Windows":
        length = members.shape[1] * patches
        keys = (members >= 0)[None, :, :, None].expand(batch, -1, -1, patches).reshape(-1, 1, 1, length)
        return cls(members.clamp(min=0), slots, keys.expand(-1, 1, length, length))

    def gather(self, hidden: Tensor) -> Tensor:
        tokens = merged(hidden, self.mask.shape[-1] // self.members.shape[1])
        return tokens.index_select(1, self.members.flatten()).reshape(-1, self.mask.shape[-1], hidden.shape[2])

    def scatter(self, windows: Tensor, like: Tensor) -> Tensor:
        tokens = windows.reshape(like.shape[0], -1, windows.shape[1] // self.members.shape[1] * windows.shape[2])
        return tokens.index_select(1, self.slots).reshape(like.shape)


class RotaryBlock(nn.Module):
    """A pre-norm block from the model's own layers, over a batch of whole pictures or over their windows.

    `head_norms` are for each head's queries and keys, before they are rotated. Without `cos` and `sin`, they are not.
    """

    def __init__(
        self,
        own: nn.Module,
        norms: Sequence[nn.Module],
        qkvo: Sequence[nn.Module],
        mlp: nn.Module,
        heads: int,
        head_norms: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.stands_for, self.heads, self.mlp = [own], heads, mlp
        self.first_norm, self.second_norm = norms
        self.query, self.key, self.value, self.out = qkvo
        self.head_norms = nn.ModuleList(head_norms)

    def forward(
        self, hidden: Tensor, cos: Tensor | None = None, sin: Tensor | None = None, windows: Windows | None = None
    ) -> Tensor:
        normed = self.first_norm(hidden)
        parts = [self.query(normed), self.key(normed)]
        for index, norm in enumerate(self.head_norms):
            parts[index] = norm(parts[index].unflatten(2, (self.heads, -1))).flatten(2)
        if cos is not None and sin is not None:
            parts = [self._rotate(part, cos, sin) for part in parts]
        parts.append(self.value(normed))
        parts = parts if windows is None else [windows.gather(part) for part in parts]
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, None if windows is None else windows.mask)
        attended = attended.transpose(1, 2).flatten(2)
        hidden = hidden + self.out(attended if windows is None else windows.scatter(attended, hidden))
        return hidden + self.mlp(self.second_norm(hidden))

    def _rotate(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The rotary embedding: one operator in the exported graph, and spelt out for `torch.compile` to fuse."""
        if torch.compiler.is_exporting():
            return torch.onnx.ops.rotary_embedding(values, cos, sin, num_heads=self.heads)
        first, second = values.unflatten(2, (self.heads, 2, -1)).unbind(3)
        cos, sin = cos[:, :, None], sin[:, :, None]
        return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=3).flatten(2)


def pictures_from_lines(inputs: Mapping[str, Any], images: Any) -> list[Tensor]:
    """`Calls.pictures`, for a processor that gives one image's patches line by line."""
    (_, down, across), patch = inputs["image_grid_thw"][0].tolist(), images.patch_size
    patches = inputs["pixel_values"].reshape(down, across, 3, patch, patch)
    return [patches.permute(2, 0, 3, 1, 4).reshape(3, down * patch, across * patch)]


class RotaryTower(nn.Module):
    """Patches with a table of positions added, rotary blocks, and a head that makes each merged patch's embedding."""

    def __init__(
        self,
        patches: PatchEmbedding,
        table: PositionTable,
        rotary: nn.Module,
        blocks: Iterable[RotaryBlock],
        head: nn.Module,
        merge: int,
    ) -> None:
        super().__init__()
        self.patches, self.table, self.rotary, self.merge = patches, table, rotary, merge
        self.blocks, self.head = nn.ModuleList(blocks), head

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        patches = patch_positions(positions, self.merge)
        hidden = self.table(self.patches(pixels), patches)
        rotary = rotary_tables(self.rotary, hidden, patches)
        for block in self.blocks:
            hidden = block(hidden, *rotary)
        return self.head(hidden)
