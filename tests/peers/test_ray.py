"""A real Ray, on this machine."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import clips
import numpy as np
import openai
import pytest
from chatting import asking
from documents import locked, scanned, tiff
from native import ROOT
from support import encoded, pictures, wait_until

from visionbridge import Encoder, VisionBridgeError
from visionbridge.integrations import transformers as integration
from visionbridge.runtime import load_features
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.client import Client
from visionbridge.serving.ray_data import encode_folder

pytestmark = pytest.mark.peers
FILES = [encoded(image, "JPEG") for image in pictures(*[(40 + index, 400 - index) for index in range(300)])]


@pytest.fixture(scope="module", autouse=True)
def quiet(tmp_path_factory):
    """With these, Ray asks no other host what cloud it is in."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        yield


@pytest.fixture
def ray(quiet):
    import ray

    ray.init(num_cpus=3, include_dashboard=False)
    yield ray
    ray.shutdown()


@pytest.fixture
def photos(tmp_path):
    for index, file in enumerate(FILES):
        (path := tmp_path / "photos" / f"{index % 2}/{index // 2}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file)
    (tmp_path / "photos/0/broken.jpg").write_bytes(FILES[0][:-300])
    return tmp_path / "photos"


def assert_whole(bundle, photos, out, count):
    encoder, shards = Encoder.load(bundle, "cpu"), [load_features(path) for path in out.glob("*.safetensors")]
    names = [name for shard in shards for name in shard]
    assert len(names) == len(set(names)) == count
    for name, image in (entry for shard in shards for entry in shard.items()):
        np.testing.assert_allclose(image.embeddings, encoder.encode(photos / name)[0].embeddings, atol=1e-5)
    assert [path.name for path in out.iterdir() if path.suffix != ".safetensors"] == ["unreadable.json"]


def test_no_image_is_lost_when_a_worker_is_killed(ray, tiled, photos, tmp_path):
    out = tmp_path / "out"
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(encode_folder, tiled.bundle, photos, out, 2, "cpu", shard_images=5)
        wait_until(lambda: len(list(out.glob("*.safetensors"))) >= 2, 120)
        actors = ray._private.state.actors().values()
        os.kill(next(a["Pid"] for a in actors if "_Worker" in a["ActorClassName"] and a["Pid"]), signal.SIGKILL)
        assert len(list(out.glob("*.safetensors"))) < 50
        summary = job.result()
    assert (summary.encoded, list(summary.unreadable)) == (300, ["0/broken.jpg"])
    assert "truncated" in json.loads((out / "unreadable.json").read_text())["0/broken.jpg"]
    assert_whole(tiled.bundle, photos, out, 300)


def test_a_second_run_does_only_what_is_missing_or_has_changed(ray, tiled, photos, tmp_path):
    out = tmp_path / "out"
    encode_folder(tiled.bundle, photos, out, backend="cpu", shard_images=20)
    shards = {path: list(load_features(path)) for path in out.glob("*.safetensors")}
    lost, changed = [path for path, names in shards.items() if len(names) == 20][:2]
    lost.unlink()
    for name in shards[changed][0], "0/broken.jpg", "new.jpg":
        (photos / name).write_bytes(encoded(*pictures((33, 44))))
    summary = encode_folder(tiled.bundle, photos, out, backend="cpu", shard_images=20)
    assert (summary.encoded, summary.kept, summary.unreadable) == (42, 260, {})
    assert_whole(tiled.bundle, photos, out, 302)
    with pytest.raises(VisionBridgeError, match="other settings"):
        encode_folder(tiled.bundle, photos, out, max_tokens=9)


def test_every_page_is_encoded_once_and_a_changed_document_again(ray, tiled, tmp_path):
    (folder := tmp_path / "documents").mkdir()
    pages, out = pictures(*[(40 + 2 * index, 60) for index in range(7)]), tmp_path / "out"
    for name, file in {"a.PDF": scanned(pages[:5]), "b.tif": tiff(*pages[5:]), "c.pdf": locked(b"secret")}.items():
        (folder / name).write_bytes(file)

    def run():
        summary = encode_folder(tiled.bundle, folder, out, backend="cpu", shard_images=2)
        assert list(json.loads((out / "unreadable.json").read_text())) == list(summary.unreadable) == ["c.pdf"]
        return summary.encoded, summary.kept

    assert (run(), run()) == ((7, 0), (0, 7))
    (folder / "a.PDF").write_bytes(scanned([pages[3]]))
    assert run() == (2, 1)
    saved = sorted(entry for path in out.glob("*.safetensors") for entry in load_features(path).items())
    assert [name for name, _ in saved] == ["a.PDF#page=1", "b.tif", "b.tif#page=2"]
    for (_, ours), theirs in zip(saved, Encoder.load(tiled.bundle, "cpu").encode([pages[3], *pages[5:]]), strict=True):
        np.testing.assert_allclose(ours.embeddings, theirs.embeddings, atol=1e-5)


def test_replicas_serve_the_encoders_rows(ray, tiled):
    from ray import serve

    from visionbridge.serving.ray_serve import deployment

    handle = serve.run(deployment(tiled.bundle, 2, "cpu", api_key="key"))
    try:
        with Client("http://127.0.0.1:8000", "key") as client, ThreadPoolExecutor(8) as pool:
            found = [image for (image,) in pool.map(client.encode, FILES[:40])]
            with pytest.raises(VisionBridgeError, match=r"400.*not a JPEG"):
                client.encode(b"junk")
        with Client("http://127.0.0.1:8000") as client, pytest.raises(VisionBridgeError, match="401"):
            client.encode(FILES[0])
        found += handle.encode.remote(FILES[40:42]).result()
        assert serve.status().applications["default"].deployments["visionbridge"].replica_states == {"RUNNING": 2}
    finally:
        serve.shutdown()
    for ours, expected in zip(found, Encoder.load(tiled.bundle, "cpu").encode(FILES[:42]), strict=True):
        np.testing.assert_allclose(ours.embeddings, expected.embeddings, atol=1e-5)


def test_replicas_take_video_and_answer_the_openai_client(ray, exported):
    from ray import serve

    from visionbridge.serving.ray_serve import deployment

    own, file, image = exported("qwen2.5-vl"), clips.clip(frames=20, fps=10), pictures((70, 100))[0]
    encoder = Encoder.load(own.bundle, "cpu")
    expected = integration.chat(integration.load_llm(encoder), encoder, "What?", encoder.encode([image]), 5)
    serve.run(deployment(own.bundle, 2, "cpu", chat=ChatSettings(str(own.checkpoint), "tiny")))
    try:
        with Client("http://127.0.0.1:8000") as client:
            np.testing.assert_allclose(client.encode(file)[0].embeddings, encoder.encode(file)[0].embeddings, atol=1e-5)
        create = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none").chat.completions.create
        chunks = create(model="tiny", messages=[asking("What?", image)], temperature=0, max_tokens=5, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    finally:
        serve.shutdown()


def test_a_folders_videos_are_encoded_beside_its_images(ray, exported, tmp_path):
    bundle = exported("qwen2.5-vl").bundle
    (folder := tmp_path / "files").mkdir()
    (folder / "a.jpg").write_bytes(FILES[0])
    (folder / "b.mp4").write_bytes(clips.clip(frames=20, fps=10))
    (folder / "cut.mp4").write_bytes(clips.clip(frames=20, fps=10)[:-900])
    assert list(encode_folder(bundle, folder, tmp_path / "out", backend="cpu").unreadable) == ["cut.mp4"]
    assert_whole(bundle, folder, tmp_path / "out", 2)


def test_the_example(tiled, photos, tmp_path):
    command = [sys.executable, ROOT / "examples/with_ray.py", tiled.bundle, photos, tmp_path / "out"]
    printed = subprocess.check_output(command, text=True, timeout=300)
    assert "encoded=300" in printed and "(40, 48)" in printed
    assert_whole(tiled.bundle, photos, tmp_path / "out", 300)
