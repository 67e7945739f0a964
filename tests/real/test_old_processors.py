"""INT8 on an emulated processor that has AVX2 and no VNNI, where the usual integer kernel saturates."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import relative_error

from visionbridge import Encoder
from visionbridge.bundle.batches import Batch
from visionbridge.export import export_model

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"),
]
PROGRAM = """
import sys, numpy, visionbridge, onnxruntime
bundle, tiles = sys.argv[1], numpy.load("tiles.npy")
from visionbridge.bundle.batches import Batch
numpy.save("ours", visionbridge.Encoder.load(bundle, "cpu", "int8").tower.run(Batch(tiles)))
numpy.save("plain", onnxruntime.InferenceSession(bundle + "/int8.runtime.onnx").run(None, {"pixels": tiles})[0])
"""


def test_int8_gives_the_same_rows_without_vnni(tiled, calibration, tmp_path):
    bundle = export_model(tiled.checkpoint, tmp_path / "b", precision="int8", calibration=calibration, engine=False)
    tiles = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    np.save(tmp_path / "tiles", tiles)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", PROGRAM, bundle.folder]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = Encoder.load(bundle.folder, "cpu", "int8").tower.run(Batch(tiles))
    assert relative_error(np.load(tmp_path / "ours.npy"), expected) < 0.01
    assert relative_error(np.load(tmp_path / "plain.npy"), expected) > 0.05
