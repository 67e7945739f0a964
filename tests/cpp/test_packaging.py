import subprocess
from pathlib import Path

import numpy as np
import pytest
from native import built
from PIL import Image
from support import pictures, relative_error

from visionbridge import Encoder


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_separate_project_links_the_installed_library_and_runs(tiled, tmp_path):
    prefix, build = tmp_path / "a prefix", tmp_path / "build"
    output("cmake", "--install", built("release"), "--prefix", prefix)
    output("cmake", "-S", Path(__file__).with_name("consumer"), "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", build)
    (expected,) = Encoder.load(tiled.bundle, "cpu").encode([Image.new("RGB", (60, 40), (128,) * 3)])
    tokens, last = output(build / "from_cpp", tiled.bundle).split()
    assert (int(tokens), float(last)) == (
        len(expected.embeddings),
        pytest.approx(expected.embeddings[-1, -1], abs=1e-4),
    )
    assert output(build / "from_c", tiled.bundle) == f"{tokens} 1 A pointer that is needed is null."
    assert "Usage" in output(prefix / "bin/visionbridge-encode", "--help")


def test_the_command_writes_rows_and_replaces_nothing_else(tiled, tmp_path):
    photo, command = tmp_path / "é photo.jpg", [built("release") / "visionbridge-encode", tiled.bundle]
    pictures((120, 90))[0].save(photo)
    output(*command, photo, tmp_path / "rows.npy")
    (expected,) = Encoder.load(tiled.bundle, "cpu").encode([photo])
    assert relative_error(np.load(tmp_path / "rows.npy"), expected.embeddings) < 1e-4
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for image, out in (photo, photo), ("absent.jpg", "rows.npy"), ("rows.npy", "rows.npy"), (photo, "absent/rows.npy"):
        done = subprocess.run([*command, image, out], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr.splitlines()[-1][:7]) == (2, "Error: ")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
