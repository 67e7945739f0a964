import json
import subprocess
import sys
from pathlib import Path

import pytest
from native import built
from stub_driver import run_with_stub_driver

from visionbridge.engines.gpu import find_gpu

pytestmark = pytest.mark.skipif(find_gpu() is not None, reason="about a machine with no GPU")
GPU_CHECK = sys.executable, Path(__file__).parents[2] / "scripts" / "gpu-check"


def test_every_kind_of_stage_runs_on_the_simulated_device_and_no_figure_is_written(tmp_path):
    options = "--simulate", "--model", "idefics3", "--model", "qwen2.5-vl", "--work", tmp_path / "work"
    command = [*GPU_CHECK, *options, "--cpp", built("release") / "visionbridge-encode"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["work"]
    progress = tmp_path / "work/simulated/progress.json"
    stages = json.loads(progress.read_text())["stages"]
    assert len(stages) == 12 and {stage["status"] for stage in stages.values()} == {"passed"}
    assert {value for stage in stages.values() for value in stage["results"].values()} == {"ran"}
    measures = {"overhead", "memory", "bytes_to_embeddings", "tower_alone", "peer_accuracy"}
    for name in "idefics3: torch.compile", "idefics3: TensorRT fp8", "idefics3: cuda":
        assert measures < set(stages[name]["results"])
    assert "mixed_sizes" in stages["qwen2.5-vl: TensorRT fp16"]["results"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert json.loads(progress.read_text())["stages"] == stages


def test_a_gpu_on_which_nothing_works_still_gives_results(tmp_path):
    """The real CuPy cannot start on the stub. TensorRT is hidden, as on a machine that has only PyTorch."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorrt_rtx'] = None")
    out, stages = tmp_path / "results.json", ("--stage", "kernels", "--stage", "TensorRT int8", "--stage", "cuda")
    command = *GPU_CHECK, "--work", tmp_path / "work", "--out", out, *stages
    assert run_with_stub_driver(tmp_path, *command, PYTHONPATH=str(tmp_path)).returncode == 1
    results = json.loads(out.read_text())
    kernels, cuda, engine = results["stages"].values()
    assert (results["gpu"], kernels["status"], cuda["status"], engine["status"]) == ("Stub", "failed", *["skipped"] * 2)
    assert "torch" in kernels["results"]["versions"] and "gates" in kernels["failures"]
    assert "TensorRT is missing" in engine["reason"]
    out.write_text("my notes")
    done = run_with_stub_driver(tmp_path, *command)
    assert (done.returncode, out.read_text()) == (2, "my notes") and "is not replaced" in done.stderr


def test_with_no_gpu_it_says_what_needs_none(tmp_path):
    done = subprocess.run(GPU_CHECK, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "--dry-run and --simulate" in done.stderr and not list(tmp_path.iterdir())
