"""What Kimi K2.5 has beyond the conformance tests."""

import clips
import pytest
from safetensors.torch import load_file

from visionbridge import Encoder, Video, VisionBridgeError


def test_the_tiny_checkpoint_is_fused_as_the_real_one_is(exported):
    names = {name for file in exported("kimi-k2.5").checkpoint.glob("*.safetensors") for name in load_file(file)}
    assert {"vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"} <= names


def test_video_is_refused_with_the_cause(exported):
    with pytest.raises(VisionBridgeError, match="attends across a video's frames"):
        Encoder.load(exported("kimi-k2.5").bundle, "cpu").encode([Video(clips.moving(2), timestamps=[0, 1])])
