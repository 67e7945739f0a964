"""Real TensorRT-RTX builds. A build shows that a graph is accepted and its attention fused, not that it runs."""

import logging
import shutil

import msgspec
import pytest

from visionbridge import VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Profile
from visionbridge.engines import builder
from visionbridge.engines.gpu import Gpu, find_gpu
from visionbridge.engines.library import find_library
from visionbridge.engines.loading import choose_engine
from visionbridge.engines.profiles import find_profile, make_profiles
from visionbridge.errors import UnavailableError
from visionbridge.runtime import build_engine

pytestmark = pytest.mark.skipif(find_gpu() is not None, reason="about building with no GPU")


def test_a_moved_bundle_builds_quietly(tiled, tmp_path, capfd):
    folder = shutil.copytree(tiled.bundle, tmp_path / "moved")
    engine = build_engine(folder)
    assert (engine.target, engine.proven_on) == ("portable", None)
    assert Bundle.open(folder).checked(engine.file).stat().st_size > (folder / "fp16.weights").stat().st_size
    assert capfd.readouterr().out == ""


def test_a_failed_build_gives_tensorrts_cause_and_changes_nothing(exported, tmp_path):
    bundle = shutil.copytree(exported("idefics3").bundle, tmp_path / "bundle")
    before = sorted(bundle.iterdir())
    with pytest.raises(VisionBridgeError, match=r"(?is)cannot build the fp8 engine for sm80: .*fp8"):
        build_engine(bundle, "fp8", "sm80")
    assert sorted(bundle.iterdir()) == before


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("visionbridge"), "propagate", True)
    return caplog


def test_attention_that_does_not_fuse_is_built_unfused_and_says_so(bundle, monkeypatch, warnings, run):
    assert build_engine(bundle).fused_attention and "may be unfused" not in warnings.text
    monkeypatch.setattr(builder, "_has_no_kernel", lambda trt, query: False)  # so that only the builder knows
    assert not build_engine(bundle, "fp32").fused_attention
    assert "found no fused kernel" in warnings.text and "up to 32 tiles" in warnings.text
    assert run("inspect", bundle).out.count("attention may be unfused") == 1


def with_geometry(folder, **changes):
    opened = Bundle.open(folder)
    geometry = msgspec.structs.replace(opened.manifest.geometry, **changes)
    return Bundle(folder, msgspec.structs.replace(opened.manifest, geometry=geometry))


@pytest.mark.parametrize("tokens", [4096, 65536], ids=["too large", "too large to be measured"])
def test_unfused_attention_lowers_the_default_tokens_to_fit(exported, warnings, tokens):
    opened = with_geometry(exported("qwen2-vl").bundle, most=tokens * 8 * 8)
    engine, _ = builder.build_plan(opened, "fp32", None, None, None, None, max_memory=1)
    assert 2**29 < max(profile.memory for profile in engine.profiles) <= 2**30
    assert f"1 x {engine.profiles[-1].largest[1]} tokens" in warnings.text


def test_unfused_attention_lowers_the_default_batch_but_never_a_named_one(bundle):
    limit = build_engine(bundle, "fp32").profiles[0].memory / 2**30 * 0.96
    (profile,) = build_engine(bundle, "fp32", max_memory=limit).profiles
    assert 1 < profile.largest[0] < 32 and profile.memory <= limit * 2**30
    for options in {"max_batch": 32, "max_memory": limit}, {"max_memory": limit / 1000}:
        with pytest.raises(VisionBridgeError, match=r"would need.*may be unfused.*--max-memory"):
            build_engine(bundle, "fp32", **options)


def test_an_engine_supersedes_only_its_own_kind(bundle):
    first, fp32 = build_engine(bundle, target="sm89"), build_engine(bundle, "fp32", "sm89")
    other, second = build_engine(bundle, target="SM120"), build_engine(bundle, target="sm89", max_batch=5)
    opened = Bundle.open(bundle)
    assert opened.manifest.engines == (fp32, other, second)
    assert {path.name for path in bundle.glob("*.plan")} == {engine.file for engine in opened.manifest.engines}
    assert first.file not in opened.manifest.files


def test_limits_are_in_tiles_and_image_tokens(tiled):
    manifest = Bundle.open(tiled.bundle).manifest

    def batches(*limits):
        (profile,) = make_profiles(manifest, *limits)
        return profile.smallest[0], profile.usual[0], profile.largest[0]

    assert [batches(None, None), batches(6, None), batches(None, 83), batches(6, 83)] == [
        (1, 10, 32),
        (1, 6, 6),
        (1, 10, 20),
        (1, 6, 6),
    ]
    for limits, message in ((0, None), "--max-batch"), ((None, 3), "3, but one tile has 4"):
        with pytest.raises(VisionBridgeError, match=message):
            batches(*limits)


def test_the_profile_with_the_largest_batch_is_chosen():
    profiles = Profile((1, 1), (1, 1), (2, 900)), Profile((1, 1), (1, 1), (16, 100))
    assert [find_profile(dict(enumerate(profiles)), (tokens,)) for tokens in (100, 101, 901)] == [1, 0, None]


def test_a_gpu_that_cuda_cannot_start_on_is_reported_as_unavailable(bundle, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.building.find_gpu", lambda: Gpu(0, "A100", "sm80"))
    with pytest.raises(UnavailableError, match=r"CUDA cannot start on this A100.*-cu12"):
        build_engine(bundle)


def test_an_unknown_target_lists_the_known_ones(bundle):
    with pytest.raises(VisionBridgeError, match=r"'sm12'.*sm89"):
        build_engine(bundle, target="sm12")


def test_an_engine_that_does_not_suit_says_what_differs_and_how_to_rebuild(bundle):
    library, ada, hopper = find_library(), Gpu(0, "RTX 4090", "sm89"), Gpu(0, "H100", "sm90")
    with pytest.raises(VisionBridgeError, match="no fp16 engine"):
        choose_engine(Bundle.open(bundle), "fp16", library, ada)
    engine, opened = build_engine(bundle, target="sm89"), Bundle.open(bundle)
    assert choose_engine(opened, "fp16", library, ada) == engine
    with pytest.raises(
        VisionBridgeError, match=f"for sm89, and this H100 is sm90.*visionbridge build {bundle} --precision fp16"
    ):
        choose_engine(opened, "fp16", library, hopper)
    older = msgspec.structs.replace(engine, library="tensorrt", version="10.14.1")
    with pytest.raises(VisionBridgeError, match=r"with TensorRT 10\.14\.1, and this is TensorRT-RTX"):
        choose_engine(Bundle(bundle, msgspec.structs.replace(opened.manifest, engines=(older,))), "fp16", library, ada)


def test_a_truncated_engine_is_named(run, bundle):
    plan = bundle / build_engine(bundle).file
    plan.write_bytes(plan.read_bytes()[:-100])
    for command in ["inspect"], ["verify", "--probes-only"]:
        done = run(*command, bundle)
        assert done.code == 2 and f"damaged: {plan.name} has" in done.err
