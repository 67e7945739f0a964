"""Commands that are killed, or cannot write, or are given a bundle that was tampered with."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import contents, pictures

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.writing import seal
from visionbridge.runtime import ImageFeatures, load_features
from visionbridge.runtime.storage.files import file_parts

FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
KILLED = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)"  # all is written, and nothing yet in place
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


def command(*arguments, before="pass"):
    program = f"{before}; from visionbridge.cli.app import main; main()"
    words = [*UNPRIVILEGED, sys.executable, "-B", "-c", program, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.fixture(params=["export", "build", "encode"])
def job(request, tiled, bundle, tmp_path):
    """A command that replaces something of value."""
    for index, image in enumerate(pictures(*[(120, 90)] * 4)):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "rows.safetensors").write_bytes(b"".join(file_parts({"old": ImageFeatures(np.ones((2, 3), "f4"))}, {})))
    return {
        "export": ["export", tiled.checkpoint, "--out", bundle, "--force", "--no-engine"],
        "build": ["build", bundle],
        "encode": ["encode", bundle, tmp_path, "--out", tmp_path / "rows.safetensors"],
    }[request.param]


def visible(folder):
    return {name: data for name, data in contents(folder).items() if "/." not in f"/{name}"}


def test_a_write_that_fails_is_named_and_leaves_everything_as_it_was(job, tmp_path):
    before, done = contents(tmp_path), command(*job, before=FULL_DISK)
    assert (done.returncode, "Cannot write" in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert {name: data for name, data in contents(tmp_path).items() if not name.endswith(".lock")} == before


def test_a_kill_loses_nothing_and_the_next_run_clears_up(job, run, tmp_path):
    before = visible(tmp_path)
    assert command(*job, before=KILLED).returncode == -9
    assert visible(tmp_path) == before and list(tmp_path.rglob("*.partial-*"))
    assert run(*job).code == 0
    assert not list(tmp_path.rglob("*.partial-*"))


def test_the_next_run_clears_up_after_a_killed_triton(run, tiled, tmp_path):
    words = "triton", tiled.bundle, "--out", tmp_path / "models"
    assert command(*words, before=KILLED.replace("fsync = lambda _", "rename = lambda *_")).returncode == -9
    assert not visible(tmp_path / "models") and contents(tmp_path / "models")
    assert run(*words).code == 0
    assert not list(tmp_path.rglob("*.partial-*"))


def test_a_read_only_bundle_serves_and_refuses_an_engine(bundle, tmp_path):
    pictures((50, 40))[0].save(tmp_path / "a.png")
    subprocess.run(["chmod", "-R", "a-w", bundle], check=True)
    assert command("encode", bundle, tmp_path / "a.png", "--out", tmp_path / "r.safetensors").returncode == 0
    assert len(load_features(tmp_path / "r.safetensors")) == 1
    assert "is read-only" in command("build", bundle).stderr
    (tmp_path / "private").mkdir(0)
    assert "private: Permission denied" in command("encode", bundle, tmp_path, "--out", tmp_path / "r").stderr


@pytest.mark.parametrize("absolute", [False, True])
def test_a_graph_that_points_outside_the_bundle_is_refused(run, bundle, absolute, tmp_path):
    for path in bundle.glob("*.onnx"):
        model, weights = onnx.load(path, load_external_data=False), path.name.partition(".")[0] + ".weights"
        shutil.copy(bundle / weights, tmp_path)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = str(tmp_path / weights) if absolute else f"../{weights}"
        path.write_bytes(model.SerializeToString())
    seal(bundle, Bundle.open(bundle).manifest)
    causes = "escapes", "not allowed", f"Failed to open file: {bundle}"  # TensorRT roots any path in the bundle
    for words in ["encode", "photo.png", "--out", "r"], ["verify", "--probes-only", "--precision", "fp16"], ["build"]:
        done = run(words[0], bundle, *words[1:])
        assert done.code == 2 and any(cause in done.err for cause in causes), done.err


def test_a_bundle_of_links_as_the_hubs_cache_keeps_it(run, tiled, tmp_path):
    for folder in "blobs", "snapshot":
        (tmp_path / folder).mkdir()
    for index, path in enumerate(tiled.bundle.iterdir()):
        shutil.copy2(path, tmp_path / f"blobs/{index}")
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{index}")
    assert run("verify", "snapshot", "--images", "photo.png", "--precision", "all").code == 0
