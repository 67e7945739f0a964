"""One backend of the C++ runtime, against the Python runtime's FP32 on the CPU."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from visionbridge.bench.timing import synthetic_jpegs
from visionbridge.bench.workloads import Workload
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import enforce
from visionbridge.errors import BackendError
from visionbridge.runtime import Encoder
from visionbridge.runtime.media.synthetic import USUAL_QUESTION

_LACKING = re.compile("built without|has no fp16 engine|No GPU was found")


def check_cpp(program: Path, bundle: Path, backend: str, workload: Workload) -> dict[str, Any]:
    """Its gate and its times in seconds, or why this build cannot run it. Raises if it fails."""
    (file,), on_cpu = synthetic_jpegs(*workload.sizes[0], 1), Encoder.load(bundle, "cpu")
    ids = ",".join(map(str, on_cpu.options(prompt=USUAL_QUESTION).instruction or ()))
    with tempfile.TemporaryDirectory() as folder:
        image, out = Path(folder, "image.jpg"), Path(folder, "embeddings.npy")
        image.write_bytes(file)
        options = [
            "--backend",
            backend,
            "--instruction",
            ids,
            "--time",
            str(1 if backend == "cpu" else workload.rounds),
        ]
        done = subprocess.run([program, bundle, image, out, *options], capture_output=True, text=True)
        if done.returncode == 2 and _LACKING.search(done.stderr):
            return {"skipped": done.stderr.strip()}
        if done.returncode:
            raise BackendError(f"It ended with code {done.returncode}. {done.stderr.strip()}")
        found = np.load(out)
    (expected,) = on_cpu.encode(file, prompt=USUAL_QUESTION)
    gate = compare_embeddings([(found if found.ndim == 2 else found[0], expected.embeddings)], "fp16")
    enforce([gate], f"The C++ {backend} backend")
    return {"gate": gate, "seconds": json.loads(done.stdout)}
