"""DeepSeek-VL's square against its processor, at its real size."""

import numpy as np
import pytest
import transformers

from visionbridge import VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families.deepseek_vl import FAMILY, geometry
from visionbridge.geometry import plan_image
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import make_tiles

# An edge of 101 or 103 is halved to a tie, which rounds to even.
SIZES = [(1, 1), (900, 2), (3, 700), (384, 384), (768, 101), (103, 768)]
SIZES += np.random.default_rng(0).integers(1, 900, (40, 2)).tolist()


def test_the_square_equals_the_processors():
    images = transformers.DeepseekVLImageProcessor()
    reference = Reference(images, None, rule := geometry(images), FAMILY)
    for size in SIZES:
        image = scene(*size, 0)
        pair = make_tiles(image, plan_image(rule, *size)), tiles_of(reference.items(image))
        assert compare_pixels([pair]).failures == (), size


@pytest.mark.parametrize(("name", "value"), [("do_pad", False), ("do_resize", False), ("min_size", 385)])
def test_a_setting_that_is_not_implemented_is_refused(name, value):
    with pytest.raises(VisionBridgeError, match=f"{name}={value}"):
        geometry(transformers.DeepseekVLImageProcessor(**{name: value}))
