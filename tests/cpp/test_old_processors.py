"""INT8 in both runtimes on an emulated processor with AVX2 and no VNNI, where the usual integer kernel saturates."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from native import built
from support import pictures, relative_error

from visionbridge import Encoder
from visionbridge.runtime.backends.onnx_runtime import open_session

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user, which scripts/test gets"
)
HASWELL = "qemu-x86_64", "-cpu", "Haswell"
RELEASED = Path(__file__).parents[1] / "bundle" / "released"
PROGRAM = """
import sys, numpy, visionbridge, onnxruntime
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
encoder = visionbridge.Encoder.load(sys.argv[1], "cpu", "int8")
numpy.save("python", encoder.encode("photo.png")[0].embeddings)
plain = OnnxRuntimeBackend(onnxruntime.InferenceSession(sys.argv[1] + "/int8.runtime.onnx"), "int8")
numpy.save("plain", visionbridge.Encoder(encoder.bundle, plain).encode("photo.png")[0].embeddings)
"""


@pytest.mark.parametrize("name", ["new", "format-1", "format-2"])
def test_int8_gives_the_same_embeddings_without_vnni(name, exported, tmp_path):
    bundle = exported("idefics3").bundle if name == "new" else RELEASED / name
    pictures((70, 50))[0].save(tmp_path / "photo.png")
    cpp = built("release") / "visionbridge-encode", bundle, "photo.png", "cpp.npy", "--precision", "int8"
    for command in (sys.executable, "-c", PROGRAM, bundle), cpp:
        subprocess.run([*HASWELL, *command], cwd=tmp_path, check=True)
    python, plain, cpp = (np.load(tmp_path / f"{runtime}.npy") for runtime in ("python", "plain", "cpp"))
    (here,) = Encoder.load(bundle, "cpu", "int8").encode(tmp_path / "photo.png")
    assert relative_error(cpp, python) < 1e-4
    assert relative_error(python, here.embeddings) < 0.01
    assert relative_error(plain, here.embeddings) > 0.02  # so the emulated processor does saturate


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads the processor's flags")
def test_the_slower_exact_kernel_is_used_only_without_vnni():
    entry = open_session(RELEASED / "format-2/int8.runtime.onnx").get_session_options().get_session_config_entry
    if "vnni" in Path("/proc/cpuinfo").read_text():
        with pytest.raises(RuntimeError, match="x64quantprecision"):
            entry("session.x64quantprecision")
    else:
        assert entry("session.x64quantprecision") == "1"
