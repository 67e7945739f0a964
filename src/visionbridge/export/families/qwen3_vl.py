"""Qwen3-VL and Cosmos3-Omni: Qwen3.5's tower, with DeepStack embeddings from some blocks for the LLM's first layers."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from visionbridge.export.families import qwen2_vl, qwen3_5
from visionbridge.geometry import Area


class Body(qwen3_5.Body):
    def __init__(self, model: PreTrainedModel, geometry: Area) -> None:
        super().__init__(model, geometry)
        self.deepstack_blocks = list(model.visual.deepstack_visual_indexes)
        self.mergers = nn.ModuleList(qwen2_vl.Merger(own, self.merge**2) for own in model.visual.deepstack_merger_list)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        (hidden, rotary), deepstack = self.start(pixels, positions), []
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, *rotary)
            if index in self.deepstack_blocks:
                deepstack.append(self.mergers[self.deepstack_blocks.index(index)](hidden))
        return torch.cat([self.merger(hidden), *deepstack], dim=1)


def deepstack(config: PreTrainedConfig) -> int:
    return len(set(config.vision_config.deepstack_visual_indexes) & set(range(config.vision_config.depth)))


FAMILY = replace(
    qwen2_vl.FAMILY, model_types=("qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"), body=Body, deepstack=deepstack
)
