"""The `openvino` backend, against ONNX Runtime's FP32."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict

import clips
import numpy as np
import pytest
from support import pictures

from visionbridge import Encoder, GateError, Video, VisionBridgeError
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import WITH_ANSWERS
from visionbridge.parity import verify
from visionbridge.runtime.backends.openvino import backend
from visionbridge.runtime.backends.openvino.library import import_openvino
from visionbridge.runtime.media.synthetic import USUAL_QUESTION
from visionbridge.serving.triton import write_repository

ABLE = import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
IMAGES = pictures((640, 480), (50, 200), (97, 96))


@pytest.mark.costly
def test_every_family_in_every_precision_that_this_processor_has(family):
    exact = Encoder.load(family.bundle, "cpu")
    given = IMAGES + [Video(clips.moving(3), timestamps=range(3))] * (exact.manifest.video is not None)
    expected = exact.encode(given, prompt=USUAL_QUESTION)
    for precision in ["fp32", *["bf16", "int8"] * ("BF16" in ABLE)]:
        found = Encoder.load(family.bundle, "openvino", precision, threads=1).encode(given, prompt=USUAL_QUESTION)
        pairs = [(a.embeddings, b.embeddings) for a, b in zip(found, expected, strict=True)]
        # The variant was calibrated on other images than these.
        assert compare_embeddings(pairs, precision, limits=WITH_ANSWERS * (precision == "int8")).failures == ()


@pytest.mark.parametrize("name", ["idefics3", "llava-clip"])
def test_large_tiles_run_one_at_a_time_in_a_graph_of_fixed_shape(exported, name, monkeypatch):
    monkeypatch.setattr(backend, "_VALUES_OF_A_LARGE_TILE", 32 * 32 * 3)
    bundle = exported(name).bundle
    expected = Encoder.load(bundle, "cpu").encode(IMAGES)
    for precision in ["fp32", *["bf16", "int8"] * ("BF16" in ABLE)]:
        encoder = Encoder.load(bundle, "openvino", precision, threads=1)
        assert not encoder.tower._compiled.input().partial_shape.is_dynamic
        pairs = [(a.embeddings, b.embeddings) for a, b in zip(encoder.encode(IMAGES), expected, strict=True)]
        assert compare_embeddings(pairs, precision, limits=WITH_ANSWERS * (precision == "int8")).failures == ()


def test_int8_runs_in_integer_products(exported):
    own = exported("qwen2.5-vl").bundle
    try:
        encoder = Encoder.load(own, "openvino", "int8")
    except GateError:
        assert "BF16" not in ABLE  # without VNNI its integer products may saturate, and then it must not serve
        return
    kinds = [
        op.get_rt_info()["runtimePrecision"].astype(str)
        for op in encoder.tower._compiled.get_runtime_model().get_ops()
        if op.get_rt_info()["layerType"].astype(str).startswith("FullyConnected")
    ]
    assert kinds.count("i8") + kinds.count("u8") == encoder.manifest.variants["int8"].quantization.layers


@pytest.mark.skipif("BF16" not in ABLE, reason="this processor has no BF16")
@pytest.mark.parametrize(("name", "large"), [("idefics3", 1), ("qwen2.5-vl", 2**18)])
def test_beside_int8_only_attention_and_rotations_are_in_bf16(exported, name, large, monkeypatch):
    """Rounding the norms and the residual stream too took a token of real SmolVLM outside the gate."""
    monkeypatch.setattr(backend, "_VALUES_OF_A_LARGE_TILE", large)
    types = defaultdict(set)
    for op in Encoder.load(exported(name).bundle, "openvino", "int8").tower._compiled.get_runtime_model().get_ops():
        kind, names = (op.get_rt_info()[key].astype(str) for key in ("layerType", "originalLayersNames"))
        kind = "attention" if "Softmax" in names or kind == "ScaledDotProductAttention" else kind
        types[kind].update(value.get_element_type().get_type_name() for value in op.input_values()[:1])
    assert types["attention"] == {"bf16"}
    assert types["MVN"] | types["RMS"] | types["Convolution"] == {"f32"}


def test_bf16_is_real_or_refused_and_needs_no_variant(tiled):
    assert "bf16" not in Encoder.load(tiled.bundle).manifest.variants
    for precision in "bf16", "fp16":
        if precision.upper() in ABLE:
            found, exact = (Encoder.load(tiled.bundle, "openvino", p).encode(IMAGES)[0] for p in (precision, "auto"))
            assert 1e-4 < np.abs(found.embeddings - exact.embeddings).max() < 1
        else:
            with pytest.raises(VisionBridgeError, match=f"no {precision} arithmetic"):
                Encoder.load(tiled.bundle, "openvino", precision)


@pytest.mark.skipif("BF16" not in ABLE, reason="this processor has no BF16")
@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "gemma4"])
def test_bf16_does_not_round_positions(exported, name):
    """A rotary angle's rounding would grow with the position, so a large image could be wrong while the probes pass."""
    runtime = Encoder.load(exported(name).bundle, "openvino", "bf16").tower._compiled.get_runtime_model()
    pending, types = (
        [op for op in runtime.get_ops() if "node_cos" in op.get_rt_info()["originalLayersNames"].astype(str)],
        set(),
    )
    while pending:
        op = pending.pop()
        types |= {value.get_element_type().get_type_name() for value in op.input_values()}
        pending += [
            value.get_node() for value in op.input_values() if op.get_rt_info()["layerType"].astype(str) != "ShapeOf"
        ]
    assert "f32" in types and "bf16" not in types


def test_a_wrong_graph_does_not_serve(tiled, monkeypatch):
    def without_an_activation(*arguments, read=backend._read):
        model = read(*arguments)
        node = next(node for node in model.get_ordered_ops() if node.get_type_name() == "Gelu")
        node.output(0).replace(node.input_value(0))
        return model

    monkeypatch.setattr(backend, "_read", without_an_activation)
    with pytest.raises(GateError, match=r"OpenVINO on .* will not serve"):
        Encoder.load(tiled.bundle, "openvino")


def test_it_outlives_its_folder_closes_and_refuses_a_forked_child(bundle):
    encoder = Encoder.load(bundle, "openvino", cache_bytes=0)
    before = encoder.encode(IMAGES)[0].embeddings
    shutil.rmtree(bundle)
    np.testing.assert_array_equal(encoder.encode(IMAGES)[0].embeddings, before)
    if not (child := os.fork()):
        try:
            encoder.encode(IMAGES[2])
        except VisionBridgeError as error:
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    encoder.close()
    with pytest.raises(VisionBridgeError, match="closed"):
        encoder.encode(IMAGES)


def test_its_telemetry_is_never_imported(tiled, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(7)")  # it stands before the real one
    script = "import sys; from visionbridge import Encoder; Encoder.load(sys.argv[1], 'openvino')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    for code, status in (script, 0), ("import openvino", 7):
        assert (
            subprocess.run([sys.executable, "-c", code, tiled.bundle], env=environment, check=False).returncode
            == status
        )


@pytest.mark.skipif("BF16" not in ABLE, reason="this processor has no BF16")
def test_verify_and_triton_take_a_precision_that_has_no_variant(exported, tmp_path):
    bundle = shutil.copytree(exported("smolvlm").bundle, tmp_path / "b")
    manifest = json.loads((bundle / "bundle.json").read_text())
    del manifest["variants"]["bf16"]
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    report = verify(bundle, backend="openvino", precision="bf16")
    assert report.passed and {"bf16 rows", "bf16 rows (video)"} <= {gate.gate for gate in report.variants[0].gates}
    assert write_repository(bundle, tmp_path / "models", backend="openvino", precision="bf16", tower="none")
