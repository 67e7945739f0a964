"""Qwen3.5 and Qwen4: Qwen2-VL, with a learned table of positions that is stretched over the picture."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.geometry import Area


class Body(qwen2_vl.Body):
    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__(model, geometry)
        self.table, self.side = model.visual.pos_embed, model.visual.num_grid_per_side

    def start(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden, rotary = super().start(pixels, positions)
        # Bilinear, with the corners of the table on those of the picture.
        patches = merged_patches.patch_positions(positions, self.merge).float()
        places = patches * (self.side - 1) / patches[-1].clamp(min=1)
        before = places.floor()
        neighbours = (before, 1 - (places - before)), ((before + 1).clamp(max=self.side - 1), places - before)
        total = sum(
            self.table((rows[:, 0] * self.side + columns[:, 1]).int()) * (down[:, :1] * across[:, 1:])
            for rows, down in neighbours
            for columns, across in neighbours
        )
        return hidden + total.to(hidden.dtype), rotary  # type: ignore[union-attr]


FAMILY = replace(qwen2_vl.FAMILY, model_types=("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), body=Body)
