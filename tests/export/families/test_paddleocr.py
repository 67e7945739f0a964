"""What PaddleOCR-VL has beyond the conformance tests."""

import pytest
from tiny import MODELS

from visionbridge import VisionBridgeError
from visionbridge.export import export_model


def test_a_transformers_that_aligns_the_tables_corners_is_refused(tmp_path):
    model, processor = MODELS["paddleocr-vl"]()
    model.model.visual.vision_model.embeddings.interpolation_align_corners = True
    with pytest.raises(VisionBridgeError, match="pip install -U transformers"):
        export_model(model, tmp_path / "bundle", processor, engine=False)
