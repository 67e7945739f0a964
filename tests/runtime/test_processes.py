"""An encoder in a process that forks, pickles it, shares its cores, or loses its folder."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import encoded, pictures

from visionbridge import Encoder, VisionBridgeError, environment
from visionbridge.integrations import transformers
from visionbridge.runtime import batching
from visionbridge.runtime.media.images import ImageSource

(PHOTO,) = pictures((70, 50))
FORKING = """
import os, shutil, sys, numpy
from visionbridge import Encoder
encoder, images = Encoder.load(sys.argv[1], "cpu", cache_bytes=0, threads=int(sys.argv[2])), ["a.png", "a.png"]
unused = Encoder.load(sys.argv[1], "cpu", threads=3)
expected = encoder.encode(images)[0].embeddings
shutil.rmtree(sys.argv[1])
for generation in range(2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        break
    before = len(os.listdir("/proc/self/task"))
    numpy.testing.assert_allclose(encoder.encode(images[0])[0].embeddings, expected, atol=1e-5)
    print(len(os.listdir("/proc/self/task")) - before, flush=True)
numpy.testing.assert_allclose(encoder.encode(images)[0].embeddings, expected, atol=1e-5)
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_a_forked_child_encodes_with_threads_of_its_own_and_exits(bundle, tmp_path, threads):
    PHOTO.save(tmp_path / "a.png")
    command = sys.executable, "-c", FORKING, bundle, str(threads)
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=120)
    assert done.stdout.split() == [str(threads - 1)] * 2


def test_it_pickles_as_its_settings(exported, tmp_path):
    folder = shutil.copytree(exported("idefics3").bundle, tmp_path / "bundle")
    encoder = Encoder.load(folder, "cpu", "int8", cache_bytes=5, threads=3)
    data = pickle.dumps(encoder)
    again = pickle.loads(data)
    assert len(data) < 1000 and (again.precision, again._cache.capacity) == ("int8", 5)
    assert "3 CPU threads" in again.tower.description
    np.testing.assert_array_equal(*(one.encode(PHOTO)[0].embeddings for one in (again, encoder)))
    with pytest.raises(VisionBridgeError, match=r"from `Encoder\.load`"):
        pickle.dumps(Encoder(encoder.bundle, encoder.tower))
    shutil.rmtree(folder)
    shutil.copytree(exported("llava-clip").bundle, folder)
    with pytest.raises(VisionBridgeError, match="another tower"):
        pickle.loads(data)


def overwrite(folder):
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(b"\x3f" * path.stat().st_size)


def empty(folder):
    for path in folder.iterdir():
        path.write_bytes(b"")


@pytest.mark.parametrize("has_room", [True, False], ids=["with a temporary folder", "without"])
@pytest.mark.parametrize("change", [overwrite, empty, shutil.rmtree])
@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_a_loaded_encoder_does_not_depend_on_its_folder(exported, tmp_path, monkeypatch, name, change, has_room):
    def results(encoder):
        features = encoder.encode(PHOTO, prompt="Why?")
        prompt = transformers.chat_prompt(encoder, "Why?", features)
        return encoder.stitch(prompt, features, exported(name).model.get_input_embeddings()).detach()

    expected = results(Encoder.load(exported(name).bundle, "cpu"))
    folder, scratch = shutil.copytree(exported(name).bundle, tmp_path / "bundle"), tmp_path / "scratch"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    if has_room:
        scratch.mkdir()
    encoder = Encoder.load(folder, "cpu")
    change(folder)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    np.testing.assert_array_equal(results(encoder), expected)
    assert not list(tmp_path.glob("scratch/visionbridge*"))


@pytest.mark.parametrize(
    ("group", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/a\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, group, files, quota):
    for name, text in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert environment.cpu_quota(tmp_path) == quota
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(environment, "cpu_quota", lambda: quota)
    assert environment.cores() == {1.5: 2, 3: 3, 0.5: 1}.get(quota, 64)


def test_threads_can_be_set_and_a_bad_number_is_named(tiled, run, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # a command sets it for its whole process
    assert (
        "5 CPU threads"
        in run("encode", tiled.bundle, "photo.png", "--out", "a.safetensors", "--backend", "cpu", "--threads", 5).err
    )
    os.environ["VISIONBRIDGE_THREADS"] = "7"
    assert Encoder.load(tiled.bundle, "cpu").tower._session.get_session_options().intra_op_num_threads == 7
    for threads in 0, -1, 1.5, "2":
        with pytest.raises(VisionBridgeError, match="threads must be a whole number"):
            Encoder.load(tiled.bundle, "cpu", threads=threads)


def test_decoding_is_bounded_by_pixels_and_not_by_threads(tiled, monkeypatch):
    running, most, lock, decode = set(), [], threading.Lock(), ImageSource.decode

    def watched(source):
        with lock:
            running.add(source)
            most.append(len(running))
        time.sleep(0.02)
        running.remove(source)
        return decode(source)

    files, encoder = (
        [encoded(image) for image in pictures(*[(600, 400)] * 12)],
        Encoder.load(tiled.bundle, "cpu", threads=16),
    )
    monkeypatch.setattr(ImageSource, "decode", watched)
    monkeypatch.setattr(batching, "_BYTES_IN_FLIGHT", int(3.9 * 600 * 400 * 8))
    assert len(encoder.encode(files)) == 12 and max(most) <= 3
