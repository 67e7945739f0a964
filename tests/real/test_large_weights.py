"""Past the 2 GB that one protobuf message can hold. It needs about 12 GB of memory."""

import numpy as np
import pytest
import torch
from support import relative_error

from visionbridge import Encoder
from visionbridge.export import export_projector
from visionbridge.export.projectors import MLP
from visionbridge.runtime import build_engine

pytestmark = pytest.mark.real


@torch.no_grad()
def test_a_bundle_over_2_gb_runs_and_builds_once_moved(tmp_path, monkeypatch):
    projector, features = MLP(64, 64, 11, 8192), np.ones((1, 2, 64), np.float32)
    expected = projector(torch.from_numpy(features)).numpy()
    moved = export_projector(projector, tmp_path / "b", engine=False).folder.rename(tmp_path / "moved")
    del projector
    monkeypatch.chdir("/")
    assert (moved / "fp32.weights").stat().st_size > 2**31
    assert relative_error(Encoder.load(moved, "cpu").project(features), expected) < 1e-4
    assert (moved / build_engine(moved).file).stat().st_size > 2**30
