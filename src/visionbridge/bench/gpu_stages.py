"""The stages of `scripts/gpu-check`, cheapest first. Each imports what it needs in its own process."""

import copy
import hashlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from visionbridge.bench.stages import SkippedError, Stage, Steps
from visionbridge.bench.workloads import Workload
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import GateResult
from visionbridge.engines.library import require_installed
from visionbridge.errors import UnavailableError
from visionbridge.runtime import Encoder, build_engine
from visionbridge.runtime.backends.choice import parse_choice
from visionbridge.runtime.backends.onnx_runtime import require_cuda_provider
from visionbridge.runtime.media.synthetic import scene

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

    from visionbridge.bench.gpu import TowerCheck
    from visionbridge.checkpoints.locating import Checkpoint

_PACKAGES = re.compile(
    r"torch(vision)?|transformers|onnxruntime(-gpu)?|cupy.*|tensorrt([-_]rtx)?[-_]cu\d+|nvidia.nvimg.*"
)
_VERDICT = re.compile(r"(tests/\S+::.+) (PASSED|FAILED|ERROR|SKIPPED)\b")


@dataclass(frozen=True)
class Model:
    name: str
    precisions: tuple[str, ...]
    make: Callable[[], tuple["PreTrainedModel", "ProcessorMixin"]] | None = None
    """Gives a model with random weights, and its processor. None if `name` is a checkpoint."""

    @property
    def title(self) -> str:
        return Path(self.name).name

    def load(self) -> tuple["PreTrainedModel | Checkpoint", "ProcessorMixin | None"]:
        from visionbridge.checkpoints.locating import Checkpoint

        return self.make() if self.make else (Checkpoint.find(self.name), None)


@dataclass(frozen=True)
class Check:
    root: Path
    """The checkout, for its tests."""
    work: Path
    """Where bundles are kept from one run to the next."""
    workload: Workload
    target: str | None = None
    cpp: Path | None = None
    """`visionbridge-encode`."""
    tests: str = "test"
    """A `pytest -k` expression that narrows the tests."""

    def stages(self, models: Sequence[Model]) -> list[Stage]:
        first, *others = models
        stages = [
            Stage("kernels", self.kernels),
            Stage("tests without TensorRT", partial(self.run_tests, "not tensorrt", "not every_family")),
            self._of(first, self.compiled, "torch.compile"),
            Stage("tests with TensorRT", partial(self.run_tests, "tensorrt", "not every_family")),
            *self._engines(first, slice(1)),
            self._of(first, self.cuda, "cuda"),
            self._of(first, self.in_cpp, "C++"),
        ]
        for model in others:
            stages += [self._of(model, self.compiled, "torch.compile"), *self._engines(model, slice(1))]
        stages += [stage for model in models for stage in self._engines(model, slice(1, None))]
        return [*stages, Stage("tests of every family", partial(self.run_tests, "gpu", "every_family"))]

    def stages_without_gpu(self, models: Sequence[Model]) -> list[Stage]:
        return [Stage(f"{m.title}: build {p}", partial(self.build, m, p)) for m in models for p in m.precisions]

    def kernels(self, steps: Steps) -> None:
        from visionbridge.bench import gpu_kernels

        steps.keep("versions", _versions())
        if gates := steps.prepare("gates", partial(gpu_kernels.gates, self.workload)):
            _keep_gates(steps, "gates", gates)
        steps.measure("milliseconds", partial(gpu_kernels.times, self.workload))

    def run_tests(self, marks: str, names: str, steps: Steps) -> None:
        """Each verdict is kept as it comes, and a later run leaves out the tests that have one."""
        if marks == "tensorrt":
            _require(require_installed)
        command = [sys.executable, "-m", "pytest", "tests/gpu", "-v", "--tb=short", "--color=no", "-pno:cacheprovider"]
        command += ["-m", marks, "-k", f"({names}) and ({self.tests})"]
        command += [f"--deselect={test}" for test in (*steps.outcome.results, *steps.outcome.failures)]
        path = os.pathsep.join(filter(None, [str(self.root / "src"), os.environ.get("PYTHONPATH")]))
        (exports := self.work / "tests").mkdir(parents=True, exist_ok=True)
        environment = {"VISIONBRIDGE_TEST_EXPORTS": str(exports), **os.environ}
        environment |= {"PYTHONPATH": path, "PYTEST_ADDOPTS": "", "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, cwd=self.root, env=environment, stdout=subprocess.PIPE, text=True) as tests:
            for line in tests.stdout or ():
                if not (verdict := _VERDICT.match(line)):
                    print(line, end="", flush=True)
                elif verdict[2] in ("PASSED", "SKIPPED"):
                    steps.keep(verdict[1], verdict[2].lower())
                else:
                    steps.fail(verdict[1], verdict[2].lower())
        is_all_done = tests.returncode == 5 and steps.outcome.results  # pytest's code when nothing is left to run
        if tests.returncode and not (steps.outcome.failures or is_all_done):
            steps.fail("pytest", f"it ended with code {tests.returncode}")

    def compiled(self, model: Model, steps: Steps) -> None:
        from visionbridge.integrations.pytorch import compiled_encoder

        if bundle := steps.prepare("export", partial(self._bundle, model, "fp16")):
            check = self._tower_check(model, steps)
            load = partial(compiled_encoder, bundle, check.source.module, cache_bytes=0)
            _measure(steps, check, {"torch fp16": load})

    def engine(self, model: Model, precision: str, steps: Steps) -> None:
        """A lower precision is timed beside the first, in one run."""
        _require(require_installed)
        loaders = {}
        for name in dict.fromkeys([model.precisions[0], precision]):
            if bundle := steps.prepare(f"export and build {name}", partial(self._built, model, name)):
                steps.keep(f"{name} engines", Bundle.open(bundle).manifest.engines)
                loaders[f"tensorrt {name}"] = partial(
                    Encoder.load, bundle, *parse_choice("tensorrt", name), cache_bytes=0
                )
        if f"tensorrt {precision}" in loaders:
            _measure(steps, self._tower_check(model, steps), loaders)

    def cuda(self, model: Model, steps: Steps) -> None:
        _require(require_cuda_provider)
        if bundle := steps.prepare("export", partial(self._bundle, model, "fp16")):
            load = partial(Encoder.load, bundle, "cuda", "fp16", cache_bytes=0)
            _measure(steps, self._tower_check(model, steps), {"cuda fp16": load})

    def in_cpp(self, model: Model, steps: Steps) -> None:
        from visionbridge.bench.gpu_cpp import check_cpp

        if self.cpp is None:
            raise SkippedError("visionbridge-encode was not found. Name it with --cpp.")
        if bundle := steps.prepare("export", partial(self._bundle, model, "fp16")):
            for backend in "tensorrt", "cuda", "cpu":
                steps.measure(backend, partial(check_cpp, self.cpp, bundle, backend, self.workload))

    def build(self, model: Model, precision: str, steps: Steps) -> None:
        _require(require_installed)
        steps.prepare("export and build", partial(self._built, model, precision))

    def _of(self, model: Model, work: Callable[[Model, Steps], None], name: str) -> Stage:
        return Stage(f"{model.title}: {name}", partial(work, model))

    def _engines(self, model: Model, part: slice) -> list[Stage]:
        return [Stage(f"{model.title}: TensorRT {p}", partial(self.engine, model, p)) for p in model.precisions[part]]

    def _bundle(self, model: Model, precision: str) -> Path:
        """One for each precision, so that the slow ones do not hold up the first."""
        folder = self.work / f"{model.title}-{hashlib.sha256(os.fsencode(model.name)).hexdigest()[:8]}-{precision}"
        if not folder.exists():
            from visionbridge.export import export_model

            calibration = None
            if precision in ("int8", "fp8"):
                (calibration := self.work / "calibration").mkdir(parents=True, exist_ok=True)
                for seed in range(12):
                    scene(640, 480, 50 + seed).save(calibration / f"{seed}.jpg", quality=90)
            source, processor = model.load()
            export_model(source, folder, processor, [precision], calibration, engine=False)
        return folder

    def _built(self, model: Model, precision: str) -> Path:
        bundle = self._bundle(model, precision)
        engines = Bundle.open(bundle).manifest.engines
        if not any(engine.proven_on and self.target in (None, engine.target) for engine in engines):
            build_engine(bundle, precision, self.target)
        return bundle

    def _tower_check(self, model: Model, steps: Steps) -> "TowerCheck":
        from visionbridge.bench.gpu import TowerCheck
        from visionbridge.export.sources.models import load_model_source

        steps.keep("versions", _versions())
        steps.keep("weights", "seeded random" if model.make else "the checkpoint's")
        return TowerCheck(load_model_source(*model.load(), {}), self.workload)


def _measure(steps: Steps, check: "TowerCheck", loaders: Mapping[str, Callable[[], Encoder]]) -> None:
    """An encoder is timed only if it passes every gate."""
    for label, load in loaders.items():
        if not (encoder := steps.prepare(f"load {label}", load)):
            continue
        tower = encoder.tower
        steps.keep(label, {"backend": tower.description, "JPEG check": getattr(tower, "jpeg_check", None)})
        variants = {label: encoder}
        if tower.gpu_jpeg:  # trained towers are more sensitive than random ones, and may not get it
            variants[f"{label}, CPU decoding"] = other = Encoder(encoder.bundle, copy.copy(tower), 0)
            other.tower.gpu_jpeg = False
        for title, variant in variants.items():
            gates = steps.prepare(f"{title} gates", partial(check.gates, variant))
            if gates and _keep_gates(steps, f"{title} gates", gates):
                check.encoders[title] = variant
    if check.encoders:
        for measure in check.overhead, check.memory, check.mixed_sizes:
            steps.measure(measure.__name__, measure)
        steps.prepare("compile the tuned peer", check.add_tuned_peer)
        for measure in check.bytes_to_embeddings, check.tower_alone, check.peer_accuracy:
            steps.measure(measure.__name__, measure)


def _keep_gates(steps: Steps, step: str, gates: Mapping[str, GateResult]) -> bool:
    steps.keep(step, gates)
    if failed := [f"{name}: {', '.join(gate.failures)}" for name, gate in gates.items() if not gate.passed]:
        steps.fail(step, "; ".join(failed))
    return not failed


def _require(check: Callable[[], None]) -> None:
    try:
        check()
    except UnavailableError as error:
        raise SkippedError(str(error)) from error


def _versions() -> dict[str, str]:
    found = {
        package.name: package.version for package in metadata.distributions() if _PACKAGES.fullmatch(package.name or "")
    }
    return {"python": platform.python_version(), **dict(sorted(found.items()))}
