"""The fixed rule's `corner_fill`, against pi0's image processor at its real size."""

import numpy as np
import pytest
import transformers as hf
from support import pictures

from visionbridge import VisionBridgeError
from visionbridge.geometry import FixedSize, plan_image
from visionbridge.runtime.media.tiling import make_tiles

FILL = 127, 128, 127
RULE = FixedSize((224, 224), "bicubic", (224, 224), corner_fill=FILL)


def test_the_picture_and_its_padding_are_the_processors():
    drawn = np.exp(np.random.default_rng(0).uniform(2, 7, (80, 2))).astype(int).tolist()
    processor = hf.PI0ImageProcessor()
    for image in pictures((640, 480), (224, 224), (1280, 720), (1, 1), (224, 1), (49, 49), *drawn):
        values = processor(images=[image], return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
        expected = np.where(values == 0, FILL, ((values + 1) * 127.5).round())
        np.testing.assert_array_equal(make_tiles(image, plan_image(RULE, *image.size))[0], expected, str(image.size))


@pytest.mark.parametrize("size", [(225, 1), (2, 500)])
def test_an_image_that_would_vanish_is_refused_as_the_processor_refuses_it(size):
    with pytest.raises((RuntimeError, ValueError)):
        hf.PI0ImageProcessor()(images=pictures(size))
    with pytest.raises(VisionBridgeError, match="too thin"):
        plan_image(RULE, *size)
