"""Writes a bundle into a Triton model repository."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import MANIFEST, Precision, Tensor
from visionbridge.bundle.writing import naming_failure, swap, workplace
from visionbridge.engines.loading import build_command
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.backends.choice import wanted_precision
from visionbridge.runtime.backends.table import BACKENDS
from visionbridge.serving.triton_edits import MODEL, config_text, is_ours, keep_users_files

_TYPES = {"uint8": "UINT8", "int32": "INT32", "float32": "FP32"}


def write_repository(
    bundle: PathLike,
    out: PathLike,
    name: str = "visionbridge",
    tower: str = "onnx",
    max_batch: int = 32,
    backend: str = "auto",
    precision: str = "auto",
    force: bool = False,
) -> list[Path]:
    """Adds the models `name`, which takes images' bytes, and `name_tower`. Other models in `out` are left alone."""
    opened, repository = Bundle.open(bundle), Path(out)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise VisionBridgeError(f"A model's name may have only letters, digits, and _ . or -, not {name!r}.")
    if tower not in ("onnx", "tensorrt", "none"):
        raise VisionBridgeError(f"Unknown tower {tower!r}. Choose from: onnx, tensorrt, none.")
    wanted = wanted_precision(opened, backend, precision)
    models = {}
    if opened.manifest.geometry is not None:
        models[name] = _whole(opened, max_batch, backend, wanted or "auto")
    if tower != "none":
        models[f"{name}_tower"] = _bare(opened, tower, max_batch, wanted)

    with naming_failure(repository):
        for target in (repository / model for model in models if (repository / model).exists()):
            if not is_ours(target):
                raise VisionBridgeError(f"{target} was not written by this command, so it is never replaced.")
            if not force:
                raise VisionBridgeError(f"{target} exists. Pass --force to replace it.")
        with workplace(repository / name) as work:  # Triton passes over hidden folders
            for model, files in models.items():
                for relative, content in files.items():
                    (path := Path(work, model, relative)).parent.mkdir(parents=True, exist_ok=True)
                    _ = path.write_text(content) if isinstance(content, str) else shutil.copyfile(content, path)
                if (repository / model).exists():
                    keep_users_files(repository / model, work / model)
            for model in models:
                (swap if (repository / model).exists() else Path.rename)(work / model, repository / model)
    return [repository / model for model in models]


def _port(side: str, name: str, kind: str, dims: Iterable[int | str], extra: str = "") -> str:
    sizes = ", ".join(str(-1 if isinstance(size, str) else size) for size in dims)
    return f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: [{sizes}]{extra} }}'


def _whole(bundle: Bundle, max_batch: int, backend: str, precision: str) -> dict[str, str | Path]:
    manifest = bundle.manifest
    lines = [
        'backend: "python"',
        f"max_batch_size: {max_batch}",
        "dynamic_batching { }",
        _port("input", "image", "STRING", [1]),
        _port("input", "max_tokens", "INT32", [1], " optional: true"),
        *[_port("input", "prompt", "STRING", [1])] * (manifest.instruction is not None),
        _port("output", "embeddings", "FP32", ["tokens", manifest.hidden_size]),
        _port("output", "tokens", "INT32", [1]),
        _port("output", "grid", "INT32", [2]),
        *[_port("output", "tile_tokens", "INT32", [1])] * bool(manifest.geometry and manifest.geometry.has_views),
        *[_port("output", "deepstack", "FP32", [manifest.deepstack, "tokens", manifest.hidden_size])]
        * bool(manifest.deepstack),
        *["instance_group { kind: KIND_CPU }"] * (backend in BACKENDS and not BACKENDS[backend].needs_nvidia),
        f'parameters {{ key: "backend" value {{ string_value: "{backend}" }} }}',
        f'parameters {{ key: "precision" value {{ string_value: "{precision}" }} }}',
    ]
    files: dict[str, str | Path] = {f"1/bundle/{name}": bundle.checked(name) for name in manifest.files}
    return files | {
        "config.pbtxt": config_text(lines),
        "1/model.py": MODEL,
        f"1/bundle/{MANIFEST}": bundle.folder / MANIFEST,
    }


def _bare(bundle: Bundle, kind: str, max_batch: int, precision: Precision | None) -> dict[str, str | Path]:
    manifest = bundle.manifest
    files: dict[str, str | Path]
    if kind == "onnx":
        if precision in ("bf16", "fp8"):
            raise VisionBridgeError(f"ONNX Runtime cannot run {precision}. Pass --tower tensorrt or --tower none.")
        variant, lines = bundle.variant(precision or "fp32"), ['backend: "onnxruntime"']
        names = {"model.onnx": variant.runtime_graph, variant.weights: variant.weights}
        files = {f"1/model.onnx/{new}": bundle.checked(old) for new, old in names.items()}
    else:
        wanted = precision or "fp16"
        engines = [e for e in manifest.engines if (e.precision, e.library) == (wanted, "tensorrt")]
        if not engines:
            raise VisionBridgeError(
                f"The bundle has no {wanted} engine from TensorRT, and Triton cannot load those of TensorRT-RTX. With "
                f"Triton's own version of TensorRT and its GPU, run: {build_command(bundle, wanted)}"
            )
        files = {"1/model.plan": bundle.checked(engines[-1].file)}
        profiles = ", ".join(f'"{index}"' for index in range(len(engines[-1].profiles)))
        lines = ['backend: "tensorrt"', f"instance_group {{ kind: KIND_GPU profile: [{profiles}] }}"]
        max_batch = min(max_batch, *(profile.largest[0] for profile in engines[-1].profiles))
    # Triton batches only if every input has the batch axis, and tables have none.
    batched = len(manifest.inputs) == 1
    lines += [f"max_batch_size: {max_batch * batched}", *["dynamic_batching { }"] * batched]

    def port(side: str, tensor: Tensor) -> str:
        return _port(side, tensor.name, _TYPES[tensor.dtype], tensor.shape[batched:])

    lines += [*(port("input", tensor) for tensor in manifest.inputs), port("output", manifest.output)]
    return files | {"config.pbtxt": config_text(lines)}
