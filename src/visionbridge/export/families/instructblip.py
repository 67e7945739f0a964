"""InstructBLIP: BLIP-2 whose Q-Former reads the prompt too, so that the embeddings depend on it."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from visionbridge.checkpoints.image_features import Inputs, Nested, image_features
from visionbridge.export.families import blip2
from visionbridge.export.sources.base import Reader


class Body(blip2.Body):
    def forward(self, pixels: Tensor, instruction: Tensor) -> Tensor:  # type: ignore[override]
        return self.read(self.qformer.embeddings(instruction[None], query_embeds=self.queries), pixels)


def features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    ids = inputs["instruction"].long().expand(len(inputs["pixel_values"]), -1)
    return image_features(model, {**inputs, "qformer_input_ids": ids})


FAMILY = replace(
    blip2.FAMILY,
    model_types=("instructblip",),
    body=Body,
    features=features,
    reader=lambda processor, config: Reader(processor.qformer_tokenizer, config.qformer_config.max_position_embeddings),
)
