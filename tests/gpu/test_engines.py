"""Real engines, through the `tensorrt` backend."""

import dataclasses
import shutil

import msgspec
import numpy as np
import pytest
import torch
from on_gpu import IMAGES, assert_close, captured, plant
from support import pictures

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.probes import Probe, Probes
from visionbridge.bundle.writing import seal
from visionbridge.engines import library
from visionbridge.engines.profiles import find_profile
from visionbridge.export import export_projector
from visionbridge.runtime import build_engine
from visionbridge.runtime.backends.gpu.tensorrt import EngineRunner
from visionbridge.runtime.postprocess.reduction import why_unsound

pytestmark = [pytest.mark.gpu, pytest.mark.tensorrt]


@pytest.mark.costly
def test_every_familys_engine_matches_the_cpu(family, tmp_path):
    folder = shutil.copytree(family.bundle, tmp_path / "bundle")
    build_engine(folder, max_batch=4)
    images = pictures((640, 480), (50, 200), (64, 48), (9, 9), (320, 240))
    ours, on_cpu = (Encoder.load(folder, name, cache_bytes=0, gpu_jpeg=False) for name in ("tensorrt", "cpu"))
    expected = on_cpu.encode(images, prompt="Why?")
    for _ in range(4):
        assert_close(ours.encode(images, prompt="Why?"), expected)
    for reduction in "average", "max":
        if not why_unsound(ours.manifest, reduction):
            options = {"max_tokens": ours.count_tokens(640, 480) - 1, "reduction": reduction}
            assert_close(ours.encode(images, **options), on_cpu.encode(images, **options))
    if not why_unsound(ours.manifest, "select"):  # which tokens are kept may turn on rounding
        budget = ours.count_tokens(640, 480) - 1
        (kept,) = ours.encode(images[0], max_tokens=budget, reduction="select")
        distances = np.linalg.norm(kept.embeddings[:, None] - expected[0].embeddings, axis=-1).min(1)
        assert len(distances) <= budget and (distances < 0.1 * np.linalg.norm(kept.embeddings, axis=1)).all()


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_the_other_precisions_match_the_cpu(exported, tmp_path, precision):
    folder = shutil.copytree(exported("idefics3").bundle, tmp_path / "bundle")
    build_engine(folder, precision, max_batch=4)
    ours, on_cpu = Encoder.load(folder, "tensorrt", precision), Encoder.load(folder, "cpu")
    assert_close(ours.encode(IMAGES[:1]), on_cpu.encode(IMAGES[:1]), precision)


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "idefics2", "instructblip"])
def test_an_engine_from_lowered_operators_matches_the_cpu(exported, tmp_path, monkeypatch, name):
    monkeypatch.setattr(library.Library, "reads_opset_23", False)
    folder = shutil.copytree(exported(name).bundle, tmp_path / "bundle")
    assert not build_engine(folder, max_batch=4).fused_attention
    ours, on_cpu = (Encoder.load(folder, backend, gpu_jpeg=False) for backend in ("tensorrt", "cpu"))
    assert_close(*(encoder.encode(IMAGES[:2], prompt="Why?") for encoder in (ours, on_cpu)))


def test_each_of_several_profiles_takes_its_own_images(with_profiles):
    ours, on_cpu = (Encoder.load(with_profiles, name, cache_bytes=0, gpu_jpeg=False) for name in ("tensorrt", "cpu"))
    profiles = dict(enumerate(ours.manifest.engines[0].profiles))
    images = pictures((290, 290), (64, 48), (150, 140), (64, 48))
    assert [find_profile(profiles, (ours.count_tokens(*i.size), 8, 8, 3)) for i in images] == [2, 0, 1, 0]
    expected = on_cpu.encode(images)
    for _ in range(4):
        assert_close(ours.encode(images), expected)
    assert len(captured(ours)[0]) == 3


def test_a_fault_in_any_one_profile_stops_the_load(with_profiles, monkeypatch):
    prepare = EngineRunner.prepare

    def faulty(runner, shapes, profile):
        sound = prepare(runner, shapes, profile)
        return dataclasses.replace(sound, launch=lambda: sound.embeddings.fill(1)) if profile == 2 else sound

    monkeypatch.setattr(EngineRunner, "prepare", faulty)
    with pytest.raises(GateError, match="will not serve"):
        Encoder.load(with_profiles, "tensorrt")


def test_a_graph_that_computes_nothing_stops_the_load(with_engine, monkeypatch):
    folder = with_engine()
    plant(
        monkeypatch, EngineRunner, "capture", "partial(graph.launch, self._stream)", "lambda: direct.embeddings.fill(1)"
    )
    with pytest.raises(GateError, match="will not serve"):
        Encoder.load(folder, "tensorrt")


def test_an_image_beyond_the_engine_says_what_to_do(exported, tmp_path):
    folder = shutil.copytree(exported("qwen2-vl").bundle, tmp_path / "bundle")
    build_engine(folder, max_tokens=100)
    with pytest.raises(VisionBridgeError, match=r"up to 100 tokens.*smaller max_tokens.*--max-tokens 144"):
        Encoder.load(folder, gpu_jpeg=False).encode(pictures((96, 96)))


def test_a_plan_that_tensorrt_cannot_read_gives_its_cause_and_the_command(with_engine, tmp_path):
    opened = Bundle.open(shutil.copytree(with_engine(), tmp_path / "bundle"))
    (opened.folder / opened.manifest.engines[0].file).write_bytes(b"not a plan" * 100)
    seal(opened.folder, opened.manifest)
    with pytest.raises(VisionBridgeError, match=r"(?s)cannot run the engine.*visionbridge build") as refusal:
        Encoder.load(opened.folder, "tensorrt")
    assert "logged no cause" not in str(refusal.value)


def test_chat_and_verify_run_on_the_engine(run, with_engine):
    folder, question = with_engine(), ("photo.png", "--prompt", "What?", "--max-new-tokens", 4)
    ours, on_cpu = (run("chat", folder, *question, "--backend", backend) for backend in ("auto", "cpu"))
    assert "Backend tensorrt" in ours.err and (ours.code, ours.out) == (0, on_cpu.out)
    assert run("verify", folder, "--images", "photo.png", "--backend", "tensorrt", "--precision", "fp16").code == 0


def test_auto_picks_the_engine_that_was_proven_here(with_engine):
    encoder = Encoder.load(with_engine())
    assert (encoder.backend, encoder.precision) == ("tensorrt", "fp16")
    assert encoder.manifest.engines[0].proven_on == encoder.tower.gpu.name


def test_an_engine_that_fails_its_probes_does_not_serve(with_engine, tmp_path):
    opened = Bundle.open(shutil.copytree(with_engine(), tmp_path / "bundle"))
    (case,) = Probes.load(opened.checked(opened.manifest.probes)).cases
    Probes([Probe(case.batch, case.tokens, case.rows[::-1])]).save(opened.folder / opened.manifest.probes)
    seal(opened.folder, opened.manifest)
    with pytest.raises(GateError, match="will not serve"):
        Encoder.load(opened.folder)


def test_an_engine_for_another_gpu_says_how_to_rebuild(with_engine, tmp_path):
    opened = Bundle.open(shutil.copytree(with_engine(), tmp_path / "bundle"))
    other = msgspec.structs.replace(opened.manifest.engines[0], target="sm61")
    seal(opened.folder, msgspec.structs.replace(opened.manifest, engines=(other,)))
    with pytest.raises(VisionBridgeError, match=r"built for sm61.*visionbridge build"):
        Encoder.load(opened.folder, "tensorrt")


def test_an_fp32_engine_is_inside_the_fp32_gate(bundle, on_cpu):
    build_engine(bundle, "fp32", max_batch=4)
    pairs = zip(Encoder.load(bundle, "tensorrt", "fp32").encode(IMAGES[:2]), on_cpu.encode(IMAGES[:2]), strict=True)
    assert compare_embeddings([(a.embeddings, b.embeddings) for a, b in pairs], "fp32").failures == ()


@torch.no_grad()
def test_a_projector_engine_takes_any_batch_and_refuses_overflow(tmp_path):
    torch.manual_seed(0)
    projector = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 48))
    export_projector(projector, tmp_path / "bundle", 32, engine=False)
    build_engine(tmp_path / "bundle", max_batch=4, max_tokens=300)
    encoder = Encoder.load(tmp_path / "bundle", "tensorrt")
    for shape in (1, 1), (5, 300), (9, 33):
        features = torch.randn(*shape, 32)
        assert (
            compare_embeddings([(encoder.project(features.numpy()), projector(features).numpy())], "fp16").failures
            == ()
        )
    with pytest.raises(VisionBridgeError, match="NaN or infinity"):
        encoder.project(np.full((1, 4, 32), 1e6, np.float32))
    with pytest.raises(VisionBridgeError, match="--max-tokens 301"):
        encoder.project(np.zeros((1, 301, 32), np.float32))
    assert np.isfinite(encoder.project(np.ones((1, 4, 32), np.float32))).all()
