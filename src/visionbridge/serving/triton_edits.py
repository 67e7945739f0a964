"""When `visionbridge triton` replaces a model, this keeps what its user added or changed."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from visionbridge.bundle.manifest import MANIFEST, PRECISIONS, Header
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log

MODEL = "from visionbridge.serving.triton_model import TritonPythonModel  # noqa: F401\n"
_CONFIG = "config.pbtxt"
_MARK, _STAMP = "# Written by `visionbridge triton`.", "# The checksum of what it wrote, by which edits are kept: "


def config_text(lines: Sequence[str]) -> str:
    return "\n".join([_MARK, _stamp_of(lines), *lines, ""])


def is_ours(model: Path) -> bool:
    return (model / _CONFIG).is_file() and _MARK in _lines(model / _CONFIG)


def keep_users_files(old: Path, new: Path) -> None:
    """Put into `new` all that is the user's in `old`. Raises if both have changed the config."""
    written = _written_files(old)
    _keep_config(old, new)
    if (script := old / "1/model.py").is_file() and _lines(script) != MODEL.splitlines():
        written.remove(script)

    def ours(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in written]

    def keep(source: str, target: str) -> None:
        if Path(target).exists() and Path(source) != script:
            raise VisionBridgeError(f"{source} is not this command's, and would be overwritten. Move it away.")
        shutil.copy2(source, target)

    shutil.copytree(old, new, symlinks=True, ignore=ours, copy_function=keep, dirs_exist_ok=True)
    with suppress(OSError):  # the ONNX tower's folder, if it is now an engine and the user had nothing there
        (new / "1/model.onnx").rmdir()


def _written_files(model: Path) -> set[Path]:
    names = [_CONFIG, "1/model.py", "1/model.plan", "1/model.onnx/model.onnx"]
    names += [f"1/model.onnx/{precision}.weights" for precision in PRECISIONS]
    with suppress(OSError, msgspec.DecodeError):
        listed = msgspec.json.decode((model / "1/bundle" / MANIFEST).read_bytes(), type=Header).files
        names += [f"1/bundle/{name}" for name in (MANIFEST, *listed)]
    return {model / name for name in names}


def _keep_config(old: Path, new: Path) -> None:
    lines, (_, new_stamp, *new_body) = _lines(old / _CONFIG), _lines(new / _CONFIG)
    stamp = next((line for line in lines if line.startswith(_STAMP)), None)
    body = [line for line in lines if line not in (_MARK, stamp)]
    if body == new_body or stamp == _stamp_of(body):
        return
    if stamp == new_stamp:
        shutil.copy2(old / _CONFIG, new / _CONFIG)
        log.info("Keeping your edits to %s.", old / _CONFIG)
    elif stamp is None:  # whether it was edited is not known
        name = next(name for name in (f"{_CONFIG}.previous-{n}" for n in count(1)) if not (old / name).exists())
        shutil.copy2(old / _CONFIG, new / name)
        log.warning("The old config is kept as %s. If you had edited it, make your edits again.", old / name)
    else:
        raise VisionBridgeError(
            f"You have edited {old / _CONFIG}, and this bundle or these options need another. Nothing was replaced. "
            "Write to another --name, and make your edits there."
        )


def _stamp_of(lines: Sequence[str]) -> str:
    return _STAMP + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", "replace").splitlines()
