"""The package as users get it, in new environments outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
from documents import page, pdf

from visionbridge import Encoder

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[2]
PROMPT = f"e.prompt(['Où <image> ?', 'a'], e.encode({str(ROOT / 'examples/house.png')!r})).input_ids.tolist()"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_cpu_alone_encodes_without_torch_and_the_extras_run_the_main_job(route, tiled, tmp_path):
    def run(program, *arguments, code=0):
        done = subprocess.run(
            [tmp_path / "env/bin" / program, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    location = f"git+file://localhost{ROOT}"  # older pips need the host
    if route == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
        location = next(tmp_path.glob("*.whl")).as_uri()
    house = ROOT / "examples/house.png"

    run("pip", "install", f"visionbridge[cpu] @ {location}")
    assert "No module named 'torch'" in run("python", "-c", "import torch", code=1)
    assert "Wrote 40 rows" in run("visionbridge", "encode", tiled.bundle, house, "--out", "rows.safetensors")
    # Without transformers, pip takes a newer major version of tokenizers.
    program = f"import visionbridge as v; e = v.Encoder.load({str(tiled.bundle)!r}); print({PROMPT})"
    expected = eval(PROMPT, {"e": Encoder.load(tiled.bundle)})
    assert run("python", "-c", program).strip() == str(expected)
    assert "--probes-only" in run("visionbridge", "verify", tiled.bundle, code=2)
    assert "Only the probes" in run("visionbridge", "verify", tiled.bundle, "--probes-only")
    assert "visionbridge[export]" in run("export-projector", tiled.checkpoint, "--out", "b", code=2)

    (tmp_path / "a.pdf").write_bytes(pdf(page(), page()))
    assert "visionbridge[pdf]" in run("visionbridge", "encode", tiled.bundle, "a.pdf", "--out", "pages", code=2)

    run("pip", "install", f"visionbridge[cpu,export,rtx,pdf] @ {location}")
    assert "for 2 images" in run("visionbridge", "encode", tiled.bundle, "a.pdf", "--out", "pages")
    assert ".plan" in run("export-projector", "HuggingFaceTB/SmolVLM-256M-Instruct", "--out", "b")
    assert (
        "red"
        in run("visionbridge", "chat", "b", house, "--prompt", "What colour is the house?")
        .lower()
        .replace(".", "")
        .split()
    )
