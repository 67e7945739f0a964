"""No command replaces a file that is not its own kind of output, or a good one with nothing."""

import shutil
import subprocess

import numpy as np
import pytest
from native import built
from support import contents

from visionbridge.runtime import load_features


@pytest.mark.parametrize(
    "command",
    [
        "encode BUNDLE photo.png --out model/model.safetensors",
        "encode BUNDLE photo.png --out BUNDLE/probes.safetensors",
        "encode BUNDLE photo.png --out link.safetensors",
        "align . --encoder model --llm model --force --out model/model.safetensors",
        "verify BUNDLE --probes-only --report index.html",
        "export model --force --out model",
    ],
)
def test_another_kind_of_file_is_not_replaced(run, tiled, bundle, tmp_path, command):
    shutil.copytree(tiled.checkpoint, "model")
    (tmp_path / "index.html").write_text("<!doctype html><p>My page")
    (tmp_path / "link.safetensors").symlink_to("model/model.safetensors")
    before, done = contents(tmp_path), run(*command.replace("BUNDLE", str(bundle)).split())
    assert (done.code, contents(tmp_path)) == (2, before) and "replaced" in done.err


def test_a_commands_own_output_is_replaced(run, tiled, tmp_path):
    for _ in range(2):
        assert run("encode", tiled.bundle, "photo.png", "--out", "embeddings.bin").code == 0
        assert run("verify", tiled.bundle, "--probes-only", "--report", "report.html").code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("phot.png", "phot.png: No such file"),
        ("photo.png photso/", "photso: No such file"),
        ("photo.png --max-tokens 1", "max_tokens is 1"),
        ("photo.png --max-tokens 1 --reduction average", "max_tokens is 1"),
        ("junk.png", "No image could be read"),
    ],
)
def test_skipping_unreadable_files_never_empties_a_good_one(run, tiled, tmp_path, arguments, cause):
    (tmp_path / "junk.png").write_text("junk")
    command = "encode", tiled.bundle, "--out", "a.safetensors", "--skip-unreadable"
    assert run(*command, "photo.png", "junk.png").code == 0 and list(load_features("a.safetensors")) == ["photo.png"]
    before, done = contents(tmp_path), run(*command, *arguments.split())
    assert (done.code, contents(tmp_path)) == (2, before) and cause in done.err


def test_the_cpp_command_replaces_only_embeddings(run, tiled, tmp_path):
    np.save("labels.npy", np.arange(6).reshape(2, 3))
    command, before = [built("release") / "visionbridge-encode", tiled.bundle, "photo.png"], contents(tmp_path)
    assert (subprocess.run([*command, "labels.npy"]).returncode, contents(tmp_path)) == (2, before)
    for _ in range(2):
        subprocess.run([*command, "ours.npy", "--threads", "1"], check=True)


def test_a_report_from_the_last_release_is_replaced(run, tiled, tmp_path):
    (report := tmp_path / "report.html").write_text(
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'"><title>Failed: earlier</title>"""
    )
    assert run("verify", tiled.bundle, "--probes-only", "--report", report).code == 0
    assert "<title>Passed" in report.read_text()
