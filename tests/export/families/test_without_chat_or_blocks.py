"""For the families that some conformance tests do not apply to. tests/integrations holds them to their own outputs."""

import shutil

import onnx_ir as ir
import pytest
from support import pictures
from tiny import RECIPES

from visionbridge import VisionBridgeError
from visionbridge.export import export_model
from visionbridge.parity import verify
from visionbridge.runtime import build_engine


def lacking(*abilities):
    return pytest.mark.parametrize("name", [name for name, one in RECIPES.items() if {*abilities} & {*one.lacks}])


@lacking("generation", "blocks")
def test_verify_passes_every_stage_that_the_model_has(exported, name, tmp_path):
    images, page = pictures((200, 150), (60, 300)), tmp_path / "page.html"
    answers = "generation" not in RECIPES[name].lacks
    report = verify(exported(name).bundle, images, "cpu", "fp32,fp16", answers, max_new_tokens=16, page=page)
    report.check()
    for variant in report.variants:
        stages = {"pixels", "prompt", f"{variant.precision} rows", *[f"{variant.precision} answers"] * answers}
        assert stages <= {gate.gate for gate in variant.gates} and variant.layers
    assert page.read_text().count("<img") >= 4


@lacking("generation")
def test_chat_and_answers_are_refused(exported, name, run):
    for command, *options in ("chat", "photo.png", "--prompt", "Why?"), ("verify", "--answers"):
        done = run(command, exported(name).bundle, *options)
        assert done.code == 2 and "writes no text" in done.err and "visionbridge.integrations.r" in done.err


def test_export_cannot_judge_such_a_model_by_its_answers(exported, calibration, tmp_path):
    with pytest.raises(VisionBridgeError, match="writes no text"):
        export_model(exported("colpali").checkpoint, tmp_path / "bundle", None, "int8", calibration, answers=True)
    assert not (tmp_path / "bundle").exists()


@lacking("blocks")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_builds_without_attention(exported, name, precision, tmp_path):
    folder = shutil.copytree(exported(name).bundle, tmp_path / "moved")
    graph = ir.load(folder / f"{precision}.onnx").graph
    assert not any(node.domain or node.op_type in ("Attention", "Softmax") for node in graph)
    assert all(profile.memory > 0 for profile in build_engine(folder, precision).profiles)
