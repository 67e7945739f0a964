import os
import shutil
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import published
import pytest
import simulated
from filelock import FileLock
from hypothesis import settings
from support import pictures
from tiny import MODELS, RECIPES

from visionbridge.cli import app
from visionbridge.engines.gpu import find_gpu
from visionbridge.export import export_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


HAS_CARD = find_gpu() is not None
if not HAS_CARD:
    simulated.install()


# One family of each kind. The others take the `costly` tests only in the tier `all_families`.
TYPICAL = {
    *("idefics3", "smolvlm", "llava-clip", "llava-next", "llava-onevision", "internvl", "qwen2.5-vl", "qwen3-vl"),
    *("mistral3", "gemma4", "instructblip", "idefics", "idefics2", "granite-docling", "hunyuan-ocr", "minicpm-v"),
}


def is_in_long_tier(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_costly = item.get_closest_marker("costly") or ("family" in given and given.get("drive") == "sanitized")
    return is_costly and given.get("family", given.get("name")) not in TYPICAL


def applies(item):
    needs = item.get_closest_marker("needs")
    return needs is None or not set(needs.args) & set(RECIPES[item.callspec.params["family"]].lacks)


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)
    for item in items:
        if is_in_long_tier(item):
            item.add_marker(pytest.mark.all_families)
        if item.get_closest_marker("simulated") and HAS_CARD:
            item.add_marker(pytest.mark.skip(reason="about what only the simulated device can see"))
        if item.get_closest_marker("tensorrt") and not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
            item.add_marker(pytest.mark.skip(reason="no TensorRT"))


@pytest.fixture(scope="module")
def device():
    """The simulated device, plugged in. None if there is a card."""
    with nullcontext() if HAS_CARD else simulated.plugged_in() as found:
        yield found


@pytest.fixture
def no_hazards(device):
    yield
    assert device is None or device.take_hazards() == []


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    """A folder for all of this run's workers. It holds the cache too, which keeps the user's own out of the tests."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = Path(os.environ.get("VISIONBRIDGE_TEST_EXPORTS", folder))  # for several runs to share
    os.environ["VISIONBRIDGE_CACHE"] = str(folder / "cache")
    return folder


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    for index, image in enumerate(pictures(*[(200 + 9 * index, 300 - 11 * index) for index in range(20)])[4:]):
        image.save(folder / f"{index}.png")
    return folder


@dataclass(frozen=True)
class Exported:
    model: Any
    processor: Any
    checkpoint: Path
    bundle: Path


@pytest.fixture(scope="session")
def exported(shared, calibration):
    """A tiny model by name, saved and exported once. Tests must not change it."""

    @cache
    def make(name, precision=None):
        precision = precision or "fp16,bf16,int8" + ",fp8" * ("fp8" not in RECIPES[name].lacks)
        folder, (model, processor) = shared / f"{name}-{precision}", MODELS[name]()
        with FileLock(f"{folder}.lock"):
            if not (folder / "bundle").exists():
                published.save(name, model, processor, folder / "checkpoint")
                export_model(folder / "checkpoint", folder / "bundle", None, precision, calibration, engine=False)
        return Exported(model, processor, folder / "checkpoint", folder / "bundle")

    return make


@pytest.fixture(scope="session", params=MODELS)
def family(request, exported):
    return exported(request.param)


@pytest.fixture(scope="session")
def tiled(exported):
    return exported("idefics3", "fp16")


@pytest.fixture
def bundle(tiled, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiled.bundle, tmp_path / "bundle")


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Runs a command in a folder that has photo.png. An error that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    pictures((120, 90))[0].save("photo.png")

    def run(*arguments, entry=app.main):
        monkeypatch.setattr(sys, "argv", ["visionbridge", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            entry()
        return Done(exit.value.code or 0, *capfd.readouterr())

    return run
