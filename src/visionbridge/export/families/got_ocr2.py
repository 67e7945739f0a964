"""GOT-OCR2: SAM's encoder over a whole page or its tiles, two strided convolutions and a linear layer."""

from PIL import Image
from torch import nn
from transformers import ProcessorMixin

from visionbridge.checkpoints.image_features import Inputs
from visionbridge.export.encoders.sam import Sam
from visionbridge.export.families.base import Family
from visionbridge.export.processors.grids import closest_ratio, tile_of

_PIXELS_PER_EMBEDDING = 64  # along an edge: patches of 16, halved by each convolution

# The checkpoint has no template: its processor writes this prompt in code. A turn's pages share one pair of tags.
CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You should follow the instructions carefully and explain your answers in detail.<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% set pages = message.content | selectattr('type', 'equalto', 'image') | list | length %}"
    "{% if pages %}<img>{{ '<imgpad>' * pages }}</img>{{ '\\n' }}{% endif %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def ask(processor: ProcessorMixin, text: str, images: list[Image.Image]) -> Inputs:
    """The processor takes these settings only with each call, and ignores its image processor's."""
    own = processor.image_processor
    settings = {name: getattr(own, name) for name in ("crop_to_patches", "min_patches", "max_patches")}
    count = (tile_of(own)[0] // _PIXELS_PER_EMBEDDING) ** 2
    return processor(text=[text], images=images, num_image_tokens=count, **settings)


FAMILY = Family(
    model_types=("got_ocr2",),
    tower_modules=("vision_tower", "multi_modal_projector"),
    geometry=lambda processor, config: closest_ratio(
        processor.image_processor, processor.image_processor.crop_to_patches
    ),
    body=lambda model, geometry: nn.Sequential(Sam(model.vision_tower, geometry.tile[:1]), model.multi_modal_projector),
    ask=ask,
    processor_defaults=lambda config: {"chat_template": CHAT_TEMPLATE},
)
