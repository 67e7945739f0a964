"""A process that ends up on the CPU must not have started CUDA, or no child that it forks can."""

import sys
from functools import partial

import pytest
from native import built
from stub_driver import run_with_stub_driver
from support import pictures

from visionbridge.runtime import build_engine

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
from visionbridge import Encoder
print(Encoder.load(sys.argv[1]).backend)
"""
ONLY_THE_CPU_EXTRA = "tensorrt", "tensorrt_rtx", "cupy", "polygraphy"


@pytest.fixture
def with_driver(tmp_path):
    return partial(run_with_stub_driver, tmp_path, check=True)


def test_with_only_the_cpu_extra(with_driver, bundle):
    build_engine(bundle, target="sm89")
    done = with_driver(sys.executable, "-c", PROGRAM, bundle, *ONLY_THE_CPU_EXTRA)
    assert done.stdout == "cpu\n"
    assert "visionbridge[tensorrt-cu12]" in done.stderr and "ONNX Runtime has no CUDA" in done.stderr


def test_with_tensorrt_only_an_engine_makes_it_look(with_driver, bundle):
    done = with_driver(sys.executable, "-c", PROGRAM, bundle)
    assert done.stdout == "cpu\n" and "no fp16 engine" in done.stderr
    build_engine(bundle, target="sm120")
    done = with_driver(sys.executable, "-c", PROGRAM, bundle)
    assert "cuInit" in done.stdout and "this Stub is sm89" in done.stderr
    done = with_driver(sys.executable, "-c", PROGRAM, bundle, CUDA_VISIBLE_DEVICES="")
    assert (done.stdout, done.stderr) == ("cpu\n", "")


def test_the_cpp_runtime_with_no_gpu_backend(with_driver, tiled, tmp_path):
    pictures((40, 30))[0].save(tmp_path / "a.png")
    done = with_driver(built("release") / "visionbridge-encode", tiled.bundle, tmp_path / "a.png", tmp_path / "a.npy")
    assert "cuInit" not in done.stdout and "Backend cpu" in done.stderr
