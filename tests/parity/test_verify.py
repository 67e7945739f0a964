"""Each planted fault must fail `verify`, at the right stage."""

import copy
import hashlib
import json
import shutil
from html.parser import HTMLParser

import msgspec
import numpy as np
import onnx_ir as ir
import pytest
import torch
from faults import FAULTS
from support import pictures
from tiny import ENCODER, HIDDEN, MODELS

from visionbridge import GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.limits import judge
from visionbridge.bundle.writing import seal
from visionbridge.export import export_model
from visionbridge.export.checks.answers import Tally
from visionbridge.export.graphs.files import save_variant
from visionbridge.parity import verification
from visionbridge.parity import verify as verify_anywhere
from visionbridge.parity.page import render

IMAGES = pictures((200, 150), (60, 300))


def verify(bundle, images=IMAGES, max_new_tokens=32, **options):
    return verify_anywhere(bundle, images, "cpu", max_new_tokens=max_new_tokens, **options)


@pytest.fixture
def llava(exported):
    return exported("llava-clip", "fp16")


def planted(source, tmp_path, precision, change):
    """A copy of the bundle in which `change` has edited one variant's graph, with checksums to match."""
    folder = shutil.copytree(source.bundle, tmp_path / "planted")
    model = ir.load(source.bundle / f"{precision}.onnx")
    change(list(model.graph))
    save_variant(model, folder, precision)
    return seal(folder, Bundle.open(folder).manifest).folder


def edit_weight(nodes, op_type, index, change):
    value = [node for node in nodes if node.op_type == op_type][index].inputs[1]
    value.const_value = ir.tensor(np.ascontiguousarray(change(value.const_value.numpy())), name=value.name)


def fault_of(report):
    assert not report.passed
    with pytest.raises(GateError):
        report.check()
    return report.variants[0].fault


def test_a_sound_bundle_passes_every_stage(tiled):
    report = verify(tiled.bundle, precision="all", answers=True)
    report.check()
    fp32, fp16 = report.variants
    names = ["pixels", "prompt", "fp32 rows", "fp32 answers", "image use", "fp32 rows (probes)"]
    assert [gate.gate for gate in fp32.gates] == names
    assert [gate.simulated for gate in fp16.gates] == [False, False, True, True, False, True]
    answers, controls = fp16.gates[3].metrics, fp16.gates[4].metrics
    assert 0 < answers["kl"] < min(controls["wrong_image_kl"], controls["shuffled_kl"]) / 100
    assert [answer.ours for answer in fp32.images[1].answers] == [answer.reference for answer in fp32.images[1].answers]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["passed"] is True


def test_an_overflow(llava, tmp_path):
    def overflow(nodes):
        edit_weight(nodes, "MatMul", 10, lambda weight: weight * np.float16(6e4))  # the second layer's fc1

    fault = fault_of(verify(planted(llava, tmp_path, "fp16", overflow), precision="fp16", answers=True))
    assert "fp16 rows: the rows hold NaN or infinity" in fault
    assert fault.endswith("diverges at vision_tower.encoder.layers.1.")


def test_a_damaged_weight(llava, tmp_path):
    def damage(nodes):
        edit_weight(nodes, "MatMul", 5, lambda weight: np.where(weight == weight.max(), 0, weight))

    folder = planted(llava, tmp_path, "fp32", damage)
    assert fault_of(verify(folder, model=llava.checkpoint)).endswith("diverges at vision_tower.encoder.layers.0.")
    assert "fp32 rows (probes)" in fault_of(verify(folder, None, probes_only=True))
    (folder / "fp16.weights").write_bytes((folder / "fp16.weights").read_bytes()[::-1])
    with pytest.raises(VisionBridgeError, match=r"fp16\.weights does not match its checksum"):
        verify(folder)


def test_swapped_channels_in_the_graph(llava, tmp_path):
    folder = planted(
        llava, tmp_path, "fp32", lambda nodes: edit_weight(nodes, "Conv", 0, lambda weight: weight[:, ::-1])
    )
    assert fault_of(verify(folder, model=llava.checkpoint)).endswith("diverges at vision_tower.embeddings.")


def test_swapped_channels_in_the_preprocessing(llava, monkeypatch):
    monkeypatch.setattr(
        "visionbridge.runtime.media.tiling._HostTools.pixels", lambda _, image: np.asarray(image)[..., ::-1]
    )
    report = verify(llava.bundle)
    assert "first stage that fails is pixels" in fault_of(report)
    assert [gate.gate for gate in report.variants[0].gates if not gate.passed] == ["pixels"]


def test_a_wrong_resize_filter(tiled, bundle):
    manifest = Bundle.open(bundle).manifest
    seal(
        bundle,
        msgspec.structs.replace(manifest, geometry=msgspec.structs.replace(manifest.geometry, filter="bilinear")),
    )
    assert "first stage that fails is pixels" in fault_of(verify(bundle))


def test_a_wrong_feature_layer(llava, tmp_path):
    model, processor = MODELS["llava-clip"]()
    model.config.vision_feature_layer = -1
    export_model(model, tmp_path / "b", processor, [], engine=False)
    fault = fault_of(verify(tmp_path / "b", model=llava.checkpoint))
    assert fault.endswith("diverges at the input of multi_modal_projector.")


def test_a_source_of_another_shape(tiled, llava):
    assert "first stage that fails is pixels: the tiles' shape" in fault_of(
        verify(tiled.bundle, model=llava.checkpoint)
    )


@torch.no_grad()
def test_an_llm_that_ignores_the_image(tiled, tmp_path):
    model, _ = MODELS["idefics3"]()
    model.model.text_model.layers[0].self_attn.o_proj.weight.zero_()
    model.save_pretrained(tmp_path)
    assert "first stage that fails is image use" in fault_of(verify(tiled.bundle, answers=True, llm=tmp_path))


def test_agreement_and_kl():
    tally = Tally()
    reference, ours = torch.tensor([[0.6, 0.4], [0.9, 0.1]]), torch.tensor([[0.4, 0.6], [0.9, 0.1]])
    assert not tally.add(ours.log(), reference.log())
    kl = pytest.approx(0.2 * np.log(1.5) / 2)
    assert tally.means() == {"top1_agreement": 0.5, "kl": kl, "opening_kl": kl}


@pytest.mark.parametrize(("wrong", "metric"), [(slice(3), "opening_kl"), (slice(1500, None), "kl")])
def test_a_long_answer_hides_no_fault_at_its_start_or_its_end(wrong, metric):
    tally, reference = Tally(), torch.tensor([[0.9, 0.1]]).repeat(2000, 1)
    ours = reference.clone()
    ours[wrong] = torch.tensor([0.6, 0.4])
    tally.add(ours.log(), reference.log())
    assert [failure.split()[0] for failure in judge("int8 answers", tally.means()).failures] == [metric]


def test_without_the_source_or_torch_only_the_probes_can_be_checked_and_must_be_asked_for(run, tiled, monkeypatch):
    monkeypatch.setenv("VISIONBRIDGE_CACHE", "elsewhere")
    for lacking, fix in ([], "--model"), (["torch"], "visionbridge[export]"):
        monkeypatch.setattr(verification, "missing", lambda extra, lacking=lacking: lacking)
        done = run("verify", tiled.bundle)
        assert (done.code, done.out, fix in done.err, "--probes-only" in done.err) == (2, "", True, True)
        report = json.loads(run("verify", tiled.bundle, "--probes-only", "--json").out)
        assert report["passed"] and report["probes_only"]
        assert [gate["gate"] for gate in report["variants"][0]["gates"]] == ["fp32 rows (probes)"]


def test_the_report_says_what_was_compared_and_paints_no_passing_error(tiled, tmp_path):
    report = verify(tiled.bundle, page=tmp_path / "r.html")
    data, page = report.to_dict(), Page((tmp_path / "r.html").read_text())
    assert data["sha256"] == hashlib.sha256((tiled.bundle / "bundle.json").read_bytes()).hexdigest()
    assert data["versions"]["torch"] == torch.__version__
    assert [limit["bound"] for limit in data["variants"][0]["gates"][2]["limits"]] == [1e-4, 5e-3]
    assert all(text in page.text for text in (data["sha256"], f"torch {torch.__version__}", "<= 0.005"))

    def heat():
        marks = [attributes for tag, attributes in Page(render(report)).tags if tag == "rect"]
        return max(float(mark["opacity"]) for mark in marks if "style" not in mark)

    assert heat() == 0
    next(iter(report.variants[0].images[0].token_errors.values()))[0] = 1e-3
    assert heat() == 0.85


@pytest.mark.parametrize("fault", FAULTS)
def test_a_subtle_fault_fails_the_fp32_gate(fault, tmp_path):
    model, processor = random_models.llava(ENCODER, HIDDEN, "siglip", strategy="full")
    with torch.no_grad():  # a real tower has quiet tokens, which a norm's epsilon matters to
        for weight in model.model.vision_tower.embeddings.parameters():
            weight /= 10
    faulty = copy.deepcopy(model)
    FAULTS[fault](faulty.model.vision_tower)
    export_model(faulty, tmp_path / "b", processor, [], engine=False)
    assert verify(tmp_path / "b", model=faulty, processor=processor).passed
    assert "fp32 rows: mean_relative_error" in fault_of(verify(tmp_path / "b", model=model, processor=processor))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_and_answers_stay_text(tiled, tmp_path):
    name = "<script>alert(1)<script> & é.png"
    (tmp_path / "photos").mkdir()
    IMAGES[0].save(tmp_path / "photos" / name)
    options = {"precision": "fp16", "answers": True, "questions": ["<iframe>?"], "page": tmp_path / "r.html"}
    report = verify(tiled.bundle, tmp_path / "photos", **options)
    assert (tmp_path / "r.html").read_text() == render(report)
    report.variants[0].images[0].answers[0].ours = '"><object>'
    page = Page(render(report))
    tags = [tag for tag, _ in page.tags]
    assert not {"script", "iframe", "object", "link", "a"} & set(tags)
    assert all(
        text in page.text for text in ("Passed", name, "<iframe>?", '"><object>', "vision_model.encoder.layers.2")
    )
    assert str(tmp_path) not in page.text
    assert [attributes["src"][:10] for tag, attributes in page.tags if tag == "img"] == ["data:image"] * 2
    assert tags.count("rect") == 40
