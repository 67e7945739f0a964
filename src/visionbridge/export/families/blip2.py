"""BLIP-2: a Q-Former's learned queries read the image, and go before the text."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.bundle.text import Layout
from visionbridge.export.families.base import Family
from visionbridge.export.processors import fixed_size
from visionbridge.geometry import Geometry


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Geometry) -> None:
        super().__init__()
        vision = model.vision_model
        self.encoder = nn.Sequential(vision.embeddings, *vision.encoder.layers, vision.post_layernorm)
        self.queries, self.projection = model.query_tokens, model.language_projection
        self.qformer = model.qformer

    def read(self, hidden: Tensor, pixels: Tensor) -> Tensor:
        """`hidden` is the queries, and then any text."""
        features, count = self.encoder(pixels), self.queries.shape[1]
        hidden = hidden.expand(pixels.shape[0], -1, -1)
        for layer in self.qformer.encoder.layer:
            hidden = layer(hidden, None, encoder_hidden_states=features, query_length=count)
        return self.projection(hidden[:, :count])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.read(self.qformer.layernorm(self.queries), pixels)


FAMILY = Family(
    model_types=("blip-2",),
    tower_modules=("vision_model", "query_tokens", "qformer", "language_projection"),
    geometry=lambda processor, config: fixed_size(processor.image_processor),
    layout=lambda processor, config: Layout(place="front"),
    body=Body,
    processor_defaults=lambda config: {"num_query_tokens": config.num_query_tokens},
    spatial=False,
    ask=lambda processor, text, images: processor(text=[text], images=images),
)
