import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from parts import save_encoder, save_llm
from PIL import Image

from visionbridge import Encoder, VisionBridgeError
from visionbridge.align import Settings, align_projector, features, training
from visionbridge.export import export_parts
from visionbridge.export.projectors import load_projector
from visionbridge.integrations.transformers import chat, load_llm

COLOURS = {"r": (200, 20, 20), "g": (20, 200, 20), "b": (20, 20, 200)}
QUICK = Settings(epochs=2, batch=4)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("align")
    save_encoder(folder / "encoder", "siglip")
    save_llm(folder / "llm", 96)
    (folder / "data").mkdir()
    lines = []
    for index in range(90):
        name = list(COLOURS)[index % 3]
        Image.new("RGB", (20, 20), tuple(level + index // 3 for level in COLOURS[name])).save(
            folder / f"data/{index}.png"
        )
        lines.append(json.dumps({"file_name": f"{index}.png", "text": name}))
    (folder / "data/metadata.jsonl").write_text("\n".join(lines))
    return folder / "data", folder / "encoder", folder / "llm"


@pytest.mark.parametrize(("kind", "sizes"), [("mlp", {}), ("qformer", {"queries": 8, "width": 64, "depth": 1})])
def test_the_exported_bundle_names_new_images(parts, kind, sizes, tmp_path):
    out, settings = (
        tmp_path / "p.safetensors",
        Settings(kind=kind, sizes=sizes, epochs=25, learning_rate=5e-3, feature_layer=-1),
    )
    result = align_projector(*parts, out, settings)
    assert result.loss < result.first_loss / 2 and result.uses_image and list(tmp_path.iterdir()) == [out]
    encoder = Encoder.load(export_parts(parts[1], out, parts[2], tmp_path / "b", [], engine=False).folder, "cpu")
    images = encoder.encode([Image.new("RGB", (33, 50), tuple(level + 7 for level in rgb)) for rgb in COLOURS.values()])
    assert [chat(load_llm(encoder), encoder, settings.prompt, [image], 1) for image in images] == list(COLOURS)
    with pytest.raises(VisionBridgeError, match="trained with feature_layer=-1, not -2"):
        export_parts(parts[1], out, parts[2], tmp_path / "c", feature_layer=-2)


def test_a_stopped_run_resumes_to_the_same_weights_and_encodes_no_image_twice(parts, tmp_path, monkeypatch):
    whole, out = align_projector(*parts, tmp_path / "whole.safetensors", QUICK), tmp_path / "resumed.safetensors"
    step, tile, steps, opened = training.Trainer._step, features.make_tiles, [], []

    def stopping(*arguments):
        steps.append(None)
        if len(steps) == 15:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(training.Trainer, "_step", stopping)
    monkeypatch.setattr(features, "make_tiles", lambda image, plan: opened.append(plan) or tile(image, plan))
    with pytest.raises(KeyboardInterrupt):
        align_projector(*parts, out, QUICK)
    with pytest.raises(VisionBridgeError, match="unfinished run with other data or settings"):
        align_projector(*parts, out, Settings(epochs=3))
    assert align_projector(*parts, out, QUICK) == whole
    assert (len(opened), len(steps)) == (90, 15 + 41 - 12)
    torch.testing.assert_close(*(load_projector(p).state_dict() for p in tmp_path.iterdir()), rtol=0, atol=0)
    with pytest.raises(VisionBridgeError, match="--force"):
        align_projector(*parts, out, QUICK)


@torch.no_grad()
def test_it_stops_if_no_gradient_reaches_the_projector(parts, tmp_path):
    llm = save_llm(tmp_path / "deaf")
    llm.model.layers[0].self_attn.o_proj.weight.zero_()
    llm.save_pretrained(tmp_path / "deaf")
    with torch.enable_grad(), pytest.raises(VisionBridgeError, match="No gradient"):
        align_projector(*parts[:2], tmp_path / "deaf", tmp_path / "p.safetensors", QUICK)


def test_the_command_shows_its_losses(run, parts):
    models = "--encoder", parts[1], "--llm", parts[2]
    done = run("align", parts[0], *models, "--out", "p.safetensors", "--kind", "linear")
    assert done.code == 0 and "held out" in done.err and "images shuffled" in done.out
    assert "has no queries" in run("align", parts[0], *models, "--out", "q.safetensors", "--queries", 4).err
    assert "exists" in run("align", parts[0], *models, "--out", "photo.png", "--force").err


def test_two_processes_give_what_one_does_with_twice_the_batch(parts, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "visionbridge", "align", parts[0], "--encoder", parts[1], "--llm", parts[2]]
    command += ["--out", tmp_path / "two.safetensors", "--batch", "4"]
    shared = {
        **os.environ,
        **place,
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "ACCELERATE_USE_CPU": "1",
        "OMP_NUM_THREADS": "1",
    }
    processes = [subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert [process.wait(120) for process in processes] == [0, 0]
    align_projector(*parts, tmp_path / "one.safetensors", Settings(batch=8))
    torch.testing.assert_close(*(load_projector(p).state_dict() for p in tmp_path.iterdir()), rtol=0, atol=2e-4)
