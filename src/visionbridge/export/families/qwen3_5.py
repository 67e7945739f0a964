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
        self.table = merged_patches.PositionTable(model.visual.pos_embed.weight, "bilinear", align_corners=True)

    def start(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden, rotary = super().start(pixels, positions)
        return self.table(hidden, merged_patches.patch_positions(positions, self.merge)), rotary


FAMILY = replace(qwen2_vl.FAMILY, model_types=("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), body=Body)
