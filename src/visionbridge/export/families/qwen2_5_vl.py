"""Qwen2.5-VL: Qwen2-VL, with most blocks attending only within windows."""

from dataclasses import replace

import msgspec
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.export.encoders import merged_patches
from visionbridge.export.families import qwen2_vl
from visionbridge.geometry import Area


class Body(qwen2_vl.Body):
    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__(model, geometry)
        self.whole = set(model.visual.fullatt_block_indexes)

    def forward(self, pixels: Tensor, positions: Tensor, members: Tensor, slots: Tensor) -> Tensor:  # type: ignore[override]
        hidden, rotary = self.start(pixels, positions)
        windows = merged_patches.Windows.of(members, slots, pixels.shape[0], self.merge**2)
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, *rotary, None if index in self.whole else windows)
        return self.merger(hidden)


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Area:
    rule = qwen2_vl.geometry(processor, config)
    return msgspec.structs.replace(rule, window=config.vision_config.window_size // rule.tile[0])


FAMILY = replace(qwen2_vl.FAMILY, model_types=("qwen2_5_vl",), geometry=geometry, body=Body)
