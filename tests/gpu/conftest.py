"""These tests run on the card if there is one, and otherwise on the simulated device. `scripts/gpu-check` runs them."""

import shutil
from functools import cache

import pytest
from filelock import FileLock

from visionbridge import Encoder
from visionbridge.bundle.folder import Bundle
from visionbridge.export import export_model, load_tower_module
from visionbridge.runtime import build_engine


@pytest.fixture(autouse=True)
def checked(no_hazards):
    """On the simulated device, a test also fails if it leaves a hazard."""


@pytest.fixture(scope="module")
def with_engine(device, exported, tmp_path_factory):
    """A copy of a tiny model's bundle with an FP16 engine. Tests must not change it."""

    @cache
    def build(name="idefics3", max_batch=8):
        source = exported(name, "fp16") if name == "idefics3" else exported(name)
        folder = shutil.copytree(source.bundle, tmp_path_factory.mktemp("gpu") / "bundle")
        build_engine(folder, max_batch=max_batch)
        return folder

    return build


@pytest.fixture(scope="module")
def with_profiles(device, exported, shared):
    """A tiny Qwen2.5-VL that takes images large enough for its engine to have three profiles."""
    folder = shared / "profiles"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            overrides = {"size.longest_edge": 4096 * 8 * 8}
            export_model(exported("qwen2.5-vl").checkpoint, folder, engine=False, processor_overrides=overrides)
        if not Bundle.open(folder).manifest.engines:
            build_engine(folder, max_tokens=4096)
    return folder


@pytest.fixture(scope="module", params=[pytest.param("tensorrt", marks=pytest.mark.tensorrt), "torch"])
def load(request, tiled, with_engine):
    """Loads the tiled model on one of the two runners, with no cache unless one is asked for."""
    from visionbridge.integrations.pytorch import compiled_encoder

    def load(**options):
        options = {"cache_bytes": 0, "gpu_jpeg": False} | options
        if request.param == "tensorrt":
            return Encoder.load(with_engine(), "tensorrt", **options)
        return compiled_encoder(tiled.bundle, load_tower_module(tiled.bundle), max_batch=8, **options)

    return load


@pytest.fixture(scope="module")
def encoder(load):
    with load() as loaded:
        yield loaded


@pytest.fixture(scope="module")
def on_cpu(tiled):
    return Encoder.load(tiled.bundle, "cpu")
