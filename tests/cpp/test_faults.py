"""Damage gives a status and a message, never a crash."""

import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from native import BAD_BUNDLE, BAD_IMAGE, GATE_FAILED, INVALID_ARGUMENT, NEWER_FORMAT, ROOT, UNAVAILABLE, request_for
from support import encoded, pictures, with_orientation

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.probes import Probe, Probes
from visionbridge.bundle.writing import seal
from visionbridge.engines.gpu import find_gpu

(PHOTO,) = pictures((40, 30))


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    yield path


def changed_copy(source, folder, path, value):
    shutil.copytree(source, folder, copy_function=os.link)
    manifest = parent = json.loads((folder / "bundle.json").read_text())
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    (folder / "bundle.json").unlink()
    (folder / "bundle.json").write_text(json.dumps(manifest))
    return folder


def test_bad_images_name_their_cause_and_the_next_one_works(tiled, drive, tmp_path):
    png, header = encoded(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0)
    cases = {
        b"": "not a JPEG or PNG",
        encoded(PHOTO, "GIF"): "not a JPEG or PNG",
        encoded(PHOTO, "JPEG")[:-150]: "truncated",
        png[: len(png) // 2]: "truncated",
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]: "250 megapixels",
    }
    requests = [request_for(tmp_path, [png, file], str(index)) for index, file in enumerate([*cases, png])]
    short = request_for(tmp_path, [bytes(11)], "short")
    short["images"][0] |= {"width": 2, "height": 2}
    *refused, fine, too_short = drive({"bundle": tiled.bundle, "encode": [*requests, short]})[0]["encode"]
    for answer, cause in zip(refused, cases.values(), strict=True):
        assert answer["status"] == BAD_IMAGE and "image 1" in answer["message"] and cause in answer["message"]
    assert len(fine["shapes"]) == 2 and too_short["status"] == BAD_IMAGE


def test_images_with_changed_bytes(tiled, drive, tmp_path):
    random, requests = np.random.default_rng(0), []
    sound = [with_orientation(PHOTO, 6), with_orientation(PHOTO, 6, "PNG"), encoded(PHOTO, "JPEG", progressive=True)]
    for index in range(300):
        file = np.frombuffer(sound[index % 3], np.uint8).copy()
        file[random.integers(0, 700 if index % 2 else len(file), 2)] = random.integers(0, 256, 2)
        requests.append(request_for(tmp_path, [file.tobytes()], str(index)))
    statuses = {answer.get("status", 0) for answer in drive({"bundle": tiled.bundle, "encode": requests})[0]["encode"]}
    assert statuses == {0, BAD_IMAGE}


def test_a_damaged_bundle_names_its_cause(tiled, drive, tmp_path):
    cases = [
        (("format_version",), 99, NEWER_FORMAT, "Upgrade visionbridge"),
        (("format",), "other", BAD_BUNDLE, "another program's"),
        (("geometry", "gamma"), 2, BAD_BUNDLE, "unknown field gamma"),
        (("geometry", "tile", 0), 0, BAD_BUNDLE, "tile must be"),
        (("files", "../secret"), {"size": 1, "sha256": ""}, BAD_BUNDLE, "outside the bundle"),
        (("variants", "fp32", "runtime_graph"), "/etc/hostname", BAD_BUNDLE, "no checksum"),
        (("variants", "fp32", "limits"), [], BAD_BUNDLE, "no limits"),
        (("variants", "fp32", "limits", 0, "metric"), "psnr", BAD_BUNDLE, "unknown metric psnr"),
        (("files", "fp32.weights", "size"), 5, BAD_BUNDLE, "bytes instead of 5"),
        (("files", "fp32.weights", "sha256"), "0", BAD_BUNDLE, "fp32.weights does not match"),
    ]
    folders = [changed_copy(tiled.bundle, tmp_path / str(i), *case[:2]) for i, case in enumerate(cases)]
    (tmp_path / "bundle.json").write_text("[" * 100_000)
    *answers, nested, absent = drive(*({"bundle": f} for f in [*folders, tmp_path, tmp_path / "absent"]))
    for answer, (_, _, status, cause) in zip(answers, cases, strict=True):
        assert answer["status"] == status and cause in answer["message"], answer
    assert (nested["status"], absent["status"]) == (BAD_BUNDLE, BAD_BUNDLE)


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "llava-onevision", "idefics2"])
def test_a_manifest_with_any_one_value_changed(name, exported, drive, tmp_path):
    source, request, sessions = exported(name).bundle, request_for(tmp_path, [encoded(PHOTO)]), []
    manifest = json.loads((source / "bundle.json").read_text())
    paths = list(leaves({key: manifest[key] for key in ("geometry", "output", "hidden_size", "deepstack")}))[:-1]
    for index, path in enumerate(path for path in paths if len(path) < 4 or path[2] == 0):
        for value in None, 1 if index % 2 else "x", 37 if index % 3 else -1:
            folder = changed_copy(source, tmp_path / str(len(sessions)), path, value)
            sessions.append({"bundle": folder, "sizes": [[1, 1], [900, 7]], "encode": [request]})
    answers = drive(*sessions)
    assert all(answer.get("message", "fine") for answer in answers)
    assert BAD_BUNDLE in {answer.get("status") for answer in answers}


def test_a_variant_that_fails_its_probes_does_not_serve(exported, drive, tmp_path):
    opened = Bundle.open(shutil.copytree(exported("idefics3").bundle, tmp_path / "bundle"))
    (case,) = Probes.load(opened.checked(opened.manifest.probes)).cases
    Probes([Probe(case.batch, case.tokens, case.rows * 1.05)]).save(opened.folder / opened.manifest.probes)
    seal(opened.folder, opened.manifest)
    (answer,) = drive({"bundle": opened.folder, "precision": "int8"})
    assert answer["status"] == GATE_FAILED and "norm_error is 0.04" in answer["message"]


@pytest.mark.parametrize(("version", "serves"), [(1, True), (2, True), (3, False)])
def test_probes_are_judged_by_the_limits_of_their_bundle(version, serves, drive, tmp_path):
    """A mean cosine near 0.995 was enough before format 3."""
    opened = Bundle.open(shutil.copytree(ROOT / f"tests/bundle/released/format-{version}", tmp_path / "bundle"))
    cases = Probes.load(opened.checked(opened.manifest.probes)).cases
    moved = [
        Probe(c.batch, c.tokens, c.rows + np.roll(c.rows, 8, -1) * np.float32([0.1] * 8 + [-0.1] * 8)) for c in cases
    ]
    Probes(moved).save(opened.folder / opened.manifest.probes)
    seal(opened.folder, opened.manifest)
    (answer,) = drive({"bundle": opened.folder, "precision": "int8"})
    assert ("mean_cosine is 0.99" not in answer.get("message", ""), "status" not in answer) == (serves, serves)


@pytest.mark.skipif(find_gpu() is not None, reason="about a machine with no GPU")
def test_nothing_falls_back_silently(tiled, exported, drive, tmp_path):
    choices = [
        ("cuda", "auto"),
        ("tensorrt", "auto"),
        ("cpu", "fp16"),
        ("cpu", "int8"),
        ("tpu", "auto"),
        ("auto", "auto"),
    ]
    *refused, chosen = drive(*({"bundle": tiled.bundle, "backend": b, "precision": p} for b, p in choices))
    assert [answer["status"] for answer in refused] == [UNAVAILABLE] * 4 + [INVALID_ARGUMENT]
    assert chosen["backend"] == "cpu" and "No GPU" in chosen["passed_over"]
    request = request_for(tmp_path, [encoded(PHOTO)])
    (answer,) = drive({"bundle": exported("instructblip").bundle, "encode": [request]})
    assert "depend on the question" in answer["encode"][0]["message"]
