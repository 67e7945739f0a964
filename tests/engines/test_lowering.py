"""Graphs for a TensorRT older than 10.15. None of those installs here, so ONNX Runtime and TensorRT-RTX read them."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from msgspec.structs import replace
from support import relative_error

from visionbridge import VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.probes import Probes
from visionbridge.engines.builder import build_plan
from visionbridge.engines.library import Library
from visionbridge.engines.lowering import lower
from visionbridge.runtime.backends.onnx_runtime import open_session


def test_every_familys_lowered_graph_is_older_and_gives_the_same(family, tmp_path):
    opened = Bundle.open(shutil.copytree(family.bundle, tmp_path / "bundle"))
    for variant in opened.manifest.variants.values():
        graph = lower(family.bundle / variant.graph)
        assert [(entry.domain, entry.version) for entry in onnx.load_from_string(graph).opset_import] == [("", 22)]
        (opened.folder / "lowered.onnx").write_bytes(graph)
        onnx.checker.check_model(opened.folder / "lowered.onnx", full_check=True)
    ours = open_session(lower(family.bundle / "fp32.onnx"), family.bundle)
    theirs = open_session(family.bundle / "fp32.runtime.onnx")
    for case in Probes.load(opened.checked(opened.manifest.probes)).cases:
        assert relative_error(*(session.run(None, case.batch.feed(session))[0] for session in (ours, theirs))) < 1e-5


def single_node(path, op_type, inputs, **attributes):
    values = [ir.val(name, ir.DataType.from_numpy(x.dtype), ir.Shape(x.shape)) for name, x in inputs.items()]
    node = ir.node(op_type, values, attributes, outputs=[ir.val("result", ir.DataType.FLOAT)])
    graph = ir.Graph(values, node.outputs, nodes=[node], opset_imports={"": 23}, name="one")
    ir.save(ir.Model(graph, ir_version=10), path)
    return path


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


SHARED_HEADS = {"q": noise(2, 6, 5, 8), "k": noise(2, 2, 7, 8), "v": noise(2, 2, 7, 4)}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Attention", SHARED_HEADS, {"scale": 0.7}),
        ("Attention", SHARED_HEADS | {"mask": noise(2, 1, 5, 7)}, {}),
        ("Attention", SHARED_HEADS | {"mask": noise(2, 1, 5, 7) > -0.5}, {}),
        ("RMSNormalization", {"x": noise(2, 3, 4), "scale": noise(3, 4)}, {"axis": 1, "epsilon": 0.1}),
        (
            "RotaryEmbedding",
            {"x": noise(2, 5, 24), "cos": noise(2, 5, 4), "sin": -noise(2, 5, 4) / 3},
            {"num_heads": 3},
        ),
    ],
)
def test_each_operator_equals_onnx_runtimes_own(tmp_path, op_type, inputs, attributes):
    path = single_node(tmp_path / "one.onnx", op_type, inputs, **attributes)
    results = (onnxruntime.InferenceSession(graph).run(None, inputs)[0] for graph in (lower(path), path))
    assert relative_error(*results) < 1e-5


def test_a_form_that_is_not_spelt_out_is_refused(tmp_path):
    with pytest.raises(VisionBridgeError, match=r"Attention needs TensorRT 10\.15"):
        lower(single_node(tmp_path / "one.onnx", "Attention", SHARED_HEADS, is_causal=1))


@pytest.mark.parametrize(
    ("version", "reads"), [("10.13.3.9", False), ("10.14.1.48", False), ("10.15.1", True), ("11.0", True)]
)
def test_which_releases_need_it(version, reads):
    assert Library("tensorrt", SimpleNamespace(__version__=version)).reads_opset_23 == reads


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lowered_attention_still_fuses(exported, monkeypatch, precision):
    """Unfused, its scores alone would take a GiB: 16,384 patches squared, for two heads."""
    opened = Bundle.open(exported("qwen2.5-vl").bundle)
    rule = replace(opened.manifest.geometry, most=4096 * 8 * 8)
    monkeypatch.setattr(Library, "reads_opset_23", False)
    engine, _ = build_plan(
        Bundle(opened.folder, replace(opened.manifest, geometry=rule)), precision, "sm89", None, 1, 4096, 8
    )
    assert engine.profiles[-1].largest[1] == 4096 and engine.profiles[-1].memory < 2**28
