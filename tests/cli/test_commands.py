import json
import subprocess
import sys

import numpy as np
import pytest
import transformers
import transformers.exporters
from own import reference_rows
from safetensors.numpy import load_file
from support import pictures, relative_error
from tiny import ENCODER

from visionbridge import Encoder, environment
from visionbridge.bench import race, random_models
from visionbridge.bench.timing import Timing
from visionbridge.cli import app
from visionbridge.engines import library

COMMANDS = ["export", "build", "verify", "encode", "chat", "inspect", "bench", "align", "serve", "triton"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example(run, command):
    assert "Example:\n    " in run(command, "--help").out


def test_help_and_inspect_import_nothing_heavy(tiled):
    for arguments in ["--help"], ["inspect", tiled.bundle]:
        command = [sys.executable, "-X", "importtime", "-m", "visionbridge", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not {"numpy", "PIL", "torch", "rich"} & {line.split("|")[-1].strip() for line in imports.splitlines()}


def test_the_main_job(run, tiled):
    settings = "--processor", "size.longest_edge=64", "--processor", "do_image_splitting=True"
    exported = run(tiled.checkpoint, "--out", "b", *settings, entry=app.export_projector)
    assert exported.code == 0
    assert "built, not yet run" in exported.out
    assert "fp16 rows, simulated" in exported.out
    assert "Tracing" in exported.err
    assert run("inspect", "b").out == exported.out
    assert json.loads(run("inspect", "b", "--json").out)["geometry"]["longest_edge"] == 64
    assert "sm89, up to 5 tiles" in run("build", "b", "--target", "sm89", "--max-tokens", 20).out
    verified = run(
        "verify", "b", "--images", "photo.png", "--answers", "--max-new-tokens", 8, "--json", "--report", "r.html"
    )
    assert (verified.code, json.loads(verified.out)["passed"]) == (0, True)
    assert run("export", tiled.checkpoint, "--out", "b", "--no-engine").code == 2
    assert "Engine   none" in run("export", tiled.checkpoint, "--out", "b", "--no-engine", "--force").out


def test_encode_names_each_tensor_by_its_path(run, tiled, tmp_path):
    images = dict(zip(["in/a/x.png", "in/é b/x.PNG", "in/z.png"], pictures((50, 50), (90, 20), (9, 9)), strict=True))
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(name)
    done = run("encode", tiled.bundle, "in", "--out", "rows.safetensors")
    assert (done.code, "Backend cpu, fp32" in done.err) == (0, True)
    saved = load_file("rows.safetensors")
    assert set(saved) == set(images)
    for name, image in images.items():
        assert relative_error(saved[name], reference_rows(tiled.model, tiled.processor, image)) < 1e-4
    (tmp_path / "in/zz.jpg").write_text("not an image")
    assert "in/zz.jpg" in run("encode", tiled.bundle, "in", "--out", "rows.safetensors").err
    np.testing.assert_equal(load_file("rows.safetensors"), saved)


def test_chat_prints_only_the_answer_and_takes_a_plain_llm(run, tiled):
    inputs = tiled.processor(text=["User:<image>What? Assistant:"], images=[pictures((120, 90))], return_tensors="pt")
    ids = tiled.model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    expected = tiled.processor.decode(ids).removesuffix("</s>") + "\n"
    plain = transformers.LlamaForCausalLM(tiled.model.config.text_config)
    plain.model, plain.lm_head = tiled.model.model.text_model, tiled.model.lm_head
    plain.save_pretrained("plain")
    for llm in [], ["--llm", "plain"]:
        assert (
            run("chat", tiled.bundle, "photo.png", "--prompt", "What?", "--max-new-tokens", 6, *llm).out == expected
        ), llm


@pytest.mark.parametrize(("hidden", "message"), [(64, "48 wide, but the hidden size of"), (48, "not the LLM")])
def test_chat_refuses_another_llm(run, tiled, hidden, message):
    random_models.idefics3(ENCODER, hidden, 2, 96, seed=1)[0].save_pretrained("other")
    done = run("chat", tiled.bundle, "photo.png", "--prompt", "What?", "--llm", "other")
    assert (done.code, message in done.err) == (2, True)


def test_a_failed_gate_exits_with_1(run, tiled):
    model, processor = random_models.idefics3(ENCODER, 48, 2, 96, seed=1)
    model.save_pretrained("other")
    processor.save_pretrained("other")
    done = run("verify", tiled.bundle, "--model", "other")
    assert done.code == 1
    assert "FAIL" in done.out
    assert "It first diverges at vision_model.embeddings.patch_embedding." in done.out


def test_bench_times_each_peer_on_the_same_work(run, tiled):
    done = run("bench", tiled.bundle, "photo.png", "--rounds", 1, "--json")
    rows, resizing, startup = json.loads(done.out)["sections"]
    remarks = {entry["name"]: entry["remark"] for entry in rows["entries"]}
    exact = ["visionbridge, cpu fp32", "visionbridge, openvino fp32", "transformers"]
    exact += ["transformers' ONNX export"] * hasattr(transformers.exporters.OnnxConfig, "ort_fusions")
    assert all(remarks[name].endswith("1.000000") for name in exact)
    assert "mean 0.999" in remarks["transformers, bf16"] and "cosine to FP32" in remarks["OpenVINO at its defaults"]
    assert json.loads(done.out)["notes"][-1].startswith("The fastest here is --backend ")
    assert "inside the pixel gate" in resizing["entries"][0]["remark"]
    assert all("peak memory" in entry["remark"] for entry in startup["entries"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export ./no/such/model --out b", "Unknown model './no/such/model'"),
        ("export . --out b", "no config.json"),
        ("export CHECKPOINT --out photo.png --force", "not a bundle"),
        ("export CHECKPOINT --out photo.png/b", "Cannot write"),
        ("export CHECKPOINT --out b --precision fp12", "Unknown precision 'fp12'"),
        ("export CHECKPOINT --out b --processor splitting", "KEY=VALUE"),
        ("export CHECKPOINT --out b --precision int8 --calibration absent", "absent does not exist"),
        ("build BUNDLE --precision bf16", "no bf16 variant"),
        ("inspect absent", "no such folder"),
        ("encode BUNDLE absent.jpg --out r.safetensors", "absent.jpg"),
        ("encode BUNDLE photo.png --out photo.png", "not a file of embeddings"),
        ("encode BUNDLE photo.png --out r.safetensors --backend cuda", "No GPU"),
        ("verify BUNDLE --images absent", "absent"),
        ("verify BUNDLE --backend tensorrt", "No GPU"),
        ("verify BUNDLE --report photo.png", "not a report"),
        ("bench BUNDLE --peers rival", "Unknown peer 'rival'"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(run, tiled, tmp_path, arguments, message):
    places = {"CHECKPOINT": tiled.checkpoint, "BUNDLE": tiled.bundle}
    photo = (tmp_path / "photo.png").read_bytes()
    done = run(*(places.get(word, word) for word in arguments.split()))
    assert (done.code, done.out) == (2, "")
    assert done.err.splitlines()[-1].startswith("Error: ")
    assert message in done.err.splitlines()[-1]
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("photo.png", photo)]


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [("encode photo.png --out r.safetensors", "cpu"), ("chat photo.png --prompt a", "export"), ("build", "rtx")],
)
def test_a_missing_extra_prints_the_install_line(run, tiled, monkeypatch, arguments, extra):
    for module in environment, library:
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    library.find_library.cache_clear()
    command, *rest = arguments.split()
    done = run(command, tiled.bundle, *rest)
    assert (done.code, f"pip install 'visionbridge[{extra}]'" in done.err) == (2, True)


@pytest.mark.parametrize(("seconds", "said"), [(1.2, True), (0.5, False)])
def test_bench_says_when_int8_is_no_faster(run, exported, monkeypatch, seconds, said):
    def timed(title, contenders, *_):
        return {name: Timing.of([seconds if "int8" in name else 1]) for name in contenders}

    monkeypatch.setattr(race, "time_in_turns", timed)
    options = "--precision", "fp32,int8", "--peers", "none", "--backend", "cpu"
    printed = run("bench", exported("idefics3").bundle, *options).out
    assert ("int8 is no faster than fp32" in printed) == said
    assert printed.endswith(f"The fastest here is --backend cpu --precision {'fp32' if said else 'int8'}.\n")


def test_bench_frees_its_contenders_when_memory_is_short(run, exported, monkeypatch):
    loaded, held = [], []

    def load(*arguments, load=Encoder.load, **options):
        held.append(sum(one.tower._session is not None for one in loaded))
        loaded.append(load(*arguments, **options))
        return loaded[-1]

    monkeypatch.setattr(Encoder, "load", load)
    monkeypatch.setattr(race, "available_memory", lambda: 0)
    monkeypatch.setattr(race, "time_in_turns", lambda title, runs, *_: dict.fromkeys(runs, Timing.of([1])))
    options = "--precision", "int8,fp32", "--peers", "none", "--backend", "cpu", "--json"
    found = json.loads(run("bench", exported("idefics3").bundle, *options).out)
    assert len(found["sections"][0]["entries"]) == 2 and "timed in 2 groups" in found["notes"][1]
    assert held == [0, 1, 1] and loaded[-1].tower._session is None
