"""What HunyuanVL has beyond the conformance tests."""

import numpy as np
import pytest
import torch
from support import pictures
from tiny.hunyuan import hunyuan

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model

(PHOTO,) = pictures((200, 150))


@pytest.fixture(scope="module")
def encoder(exported):
    return Encoder.load(exported("hunyuan-ocr").bundle, "cpu")


def test_pooling_keeps_the_lines_and_gives_the_models_positions(exported, encoder):
    (whole,), (small,) = encoder.encode([PHOTO]), encoder.encode([PHOTO], max_tokens=42, reduction="average")
    assert small.grid == (5, 7)
    lines, pooled = (one.embeddings[1:-1].reshape(one.grid[0], one.grid[1] + 1, -1) for one in (whole, small))
    expected = torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(lines[:, :-1]).movedim(2, 0), small.grid)
    np.testing.assert_allclose(pooled[:, :-1], expected.movedim(0, 2), atol=1e-5)
    np.testing.assert_array_equal(pooled[:, -1], lines[:5, -1])
    np.testing.assert_array_equal(small.embeddings[[0, -1]], whole.embeddings[[0, -1]])
    prompt = encoder.prompt(f"a{encoder.text.image_marker}b", [small])
    ids, model = torch.from_numpy(prompt.input_ids), exported("hunyuan-ocr").model.model
    positions, _ = model.get_rope_index(ids, (ids == encoder.text.placeholder_id).int(), torch.tensor([[1, 10, 14]]))
    np.testing.assert_array_equal(prompt.position_ids, positions)


def test_a_placeholder_without_its_start_and_end_is_refused_as_by_the_processor(encoder):
    with pytest.raises(VisionBridgeError, match="<hy_start><hy_image><hy_end>"):
        encoder.prompt("<hy_image>Why?", encoder.encode([PHOTO]))


def test_settings_that_would_change_the_prompt_are_refused(tmp_path):
    model, processor = hunyuan(axes=(2, 3, 3))
    with pytest.raises(VisionBridgeError, match="3 axes of positions"):
        export_model(model, tmp_path / "bundle", processor)
    model, processor = hunyuan()
    processor.cat_extra_token = False
    with pytest.raises(VisionBridgeError, match="cat_extra_token=False"):
        export_model(model, tmp_path / "bundle", processor)
