"""Video on the GPU path, where frames are resized and joined on the device."""

import pytest
from on_gpu import IMAGES, assert_close
from support import moving

from visionbridge import Encoder, Video

pytestmark = [pytest.mark.gpu, pytest.mark.tensorrt]


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "llava-onevision", "smolvlm"])
def test_an_engine_takes_frames_beside_images(with_engine, name):
    given = [IMAGES[0], Video(moving(9, (160, 120)), timestamps=range(9), frames=5), IMAGES[1]]
    with Encoder.load(with_engine(name), "tensorrt") as encoder:
        expected = Encoder.load(encoder.bundle.folder, "cpu").encode(given)
        for on_device in True, False, True:  # new, and then from the cache
            found = encoder.encode(given, on_device)
            assert_close(found, expected)
            assert hasattr(found[1].embeddings, "get") == on_device
