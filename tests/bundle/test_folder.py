import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import pictures

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import FORMAT_VERSION
from visionbridge.parity import verify
from visionbridge.runtime import build_engine

RELEASED = Path(__file__).parent / "released"


def edit(bundle, change):
    manifest = json.loads((bundle / "bundle.json").read_text())
    change(manifest)
    (bundle / "bundle.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bundle_of_each_released_format_opens_whole(version, tmp_path):
    folder, (rows, length) = RELEASED / f"format-{version}", {1: (28, 48), 2: (55, 58), 3: (16, 19)}[version]
    report = verify(folder, backend="cpu", precision="all", probes_only=True)
    assert report.passed
    assert [variant.precision for variant in report.variants] == ["fp32", "fp16", "int8"]
    encoder = Encoder.load(folder, "cpu")
    features = encoder.encode([np.zeros((40, 90, 3), np.uint8)])
    assert features[0].embeddings.shape == (rows, 16)
    assert encoder.prompt(f"a{encoder.text.image_marker}b", features).input_ids.shape == (1, length)
    build_engine(copy := shutil.copytree(folder, tmp_path / "copy"))
    np.testing.assert_equal(*map(vars, features + Encoder.load(copy, "cpu").encode([np.zeros((40, 90, 3), np.uint8)])))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_keeps_its_earlier_limits_even_once_an_engine_is_added(version, tmp_path):
    build_engine(raised := shutil.copytree(RELEASED / f"format-{version}", tmp_path / "raised"))
    assert Bundle.open(raised).manifest.format_version == FORMAT_VERSION
    for folder in RELEASED / f"format-{version}", raised:
        report = verify(folder, backend="cpu", precision="fp32,int8", probes_only=True)
        bounds = [[limit.bound for limit in variant.gates[0].limits] for variant in report.variants]
        assert bounds == [[1e-4], [0.99, 0.9, 0.03]]
        assert all(gate.limits for gate in Bundle.open(folder).manifest.parity)


def test_probes_are_judged_by_the_limits_that_the_bundle_records(tmp_path):
    folder = shutil.copytree(RELEASED / "format-3", tmp_path / "bundle")
    edit(folder, lambda m: m["variants"]["int8"]["limits"][0].update(bound=0.9999999))
    with pytest.raises(GateError, match=r"mean_cosine is 0\.99"):
        Encoder.load(folder, "cpu", "int8")


def test_a_bundle_holds_no_path_and_works_once_moved(tiled, bundle, tmp_path, monkeypatch):
    for file in bundle.iterdir():
        for private in tiled.checkpoint.parent, Path(np.__file__).parents[1]:
            assert bytes(private) not in file.read_bytes(), file.name
    moved = shutil.move(bundle, tmp_path / "café [2]")
    monkeypatch.chdir("/")
    before = {file: file.stat().st_mtime_ns for file in [moved, *moved.iterdir()]}
    ours, expected = (Encoder.load(path, "cpu").encode(pictures((50, 40)))[0] for path in (moved, tiled.bundle))
    np.testing.assert_array_equal(ours.embeddings, expected.embeddings)
    assert before == {file: file.stat().st_mtime_ns for file in [moved, *moved.iterdir()]}


@pytest.mark.parametrize("name", ["fp32.weights", "fp32.runtime.onnx"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "bytes instead of"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "checksum"),
    ],
)
def test_a_damaged_file_is_named(bundle, name, damage, message):
    damage(bundle / name)
    with pytest.raises(VisionBridgeError, match=f"damaged: {name} .*{message}"):
        Encoder.load(bundle, "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=99, novelty=1), "format version 99.*Upgrade"),
        (lambda m: m.update(format="other"), "not a bundle"),
        (lambda m: m.pop("hidden_size"), "damaged.*hidden_size"),
        (lambda m: m["geometry"].update(flip=True), "damaged.*flip"),
        (lambda m: m["variants"]["fp32"].update(weights="../fp32.weights"), "damaged.*weights"),
        (lambda m: m["variants"]["fp32"].pop("limits"), "damaged.*no limits"),
        (lambda m: m["variants"]["fp32"]["limits"][0].update(metric="psnr"), "damaged.*unknown metric psnr"),
        (lambda m: m.update(probes="/probes.safetensors"), "damaged.*probes"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(bundle, change, message):
    edit(bundle, change)
    with pytest.raises(VisionBridgeError, match=message):
        Bundle.open(bundle)


def test_what_is_not_a_bundle(tmp_path):
    with pytest.raises(VisionBridgeError, match="no such folder"):
        Bundle.open(tmp_path / "absent")
    with pytest.raises(VisionBridgeError, match=r"cannot read its bundle\.json"):
        Bundle.open(tmp_path)
    (tmp_path / "bundle.json").write_bytes(b'{"format": "\xff')
    with pytest.raises(VisionBridgeError, match="damaged"):
        Bundle.open(tmp_path)
