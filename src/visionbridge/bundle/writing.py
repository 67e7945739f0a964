"""Writes files and bundles so that a failure or a kill at any moment leaves the earlier ones intact."""

import ctypes
import glob
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from visionbridge.bundle.folder import Bundle, PathLike, describe_file
from visionbridge.bundle.manifest import FORMAT, FORMAT_VERSION, MANIFEST, Engine, Header, Manifest, to_json
from visionbridge.errors import VisionBridgeError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VisionBridgeError(f"Cannot write {path}: {error.strerror or error}.") from error


def _flush(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, and move it over `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise VisionBridgeError(f"Cannot write {path}: it exists and is not a regular file.")
    with workplace(target) as partial:
        partial.touch()
        yield partial
        _flush(partial)
        partial.replace(target)


@contextmanager
def workplace(target: Path) -> Iterator[Path]:
    """Yield a path to create, in a hidden folder beside `target`.

    The folder is deleted when the block ends or, if the process is killed, by the next writer of `target`.
    """
    with naming_failure(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target.parent, glob.escape(target.name))
        work = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
        try:
            with FileLock(work / "lock"):
                yield work / "new"
        finally:
            shutil.rmtree(work, ignore_errors=True)


def remove_abandoned(folder: Path, pattern: str) -> None:
    """Delete what killed writers of these names left. A running one holds its lock from before it makes `new`."""
    for new in list(folder.glob(f".{pattern}.partial-*/new")):
        with suppress(OSError), FileLock(new.parent / "lock", timeout=0):
            shutil.rmtree(new.parent)


def refuse_other_kind(path: PathLike, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Raise if there is a file at `path` with something in it, other than the `kind` that the caller writes."""
    target = Path(path)
    with naming_failure(target):
        if target.is_file() and target.stat().st_size and not is_ours(target):
            raise VisionBridgeError(f"{path} exists and is not {kind}, so it is not replaced. Choose another name.")


def write_file(path: PathLike, data: bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Record the checksum of every file in a staged folder, and write its manifest."""
    paths = sorted(path for path in folder.iterdir() if path.name not in (MANIFEST, ".lock"))
    for path in paths:
        _flush(path)
    manifest = msgspec.structs.replace(manifest, files={path.name: describe_file(path) for path in paths})
    write_file(folder / MANIFEST, to_json(manifest))
    return Bundle(folder, manifest)


def add_engine(folder: Path, engine: Engine, plan: bytes | memoryview) -> None:
    """Add the engine's file first and replace the manifest last.

    It replaces any engine with the same precision, library and target.
    """

    def same_kind(other: Engine) -> bool:
        return (other.precision, other.library, other.target) == (engine.precision, engine.library, engine.target)

    with naming_failure(folder), FileLock(folder / ".lock"):
        manifest = Bundle.open(folder).manifest
        write_file(folder / engine.file, plan)
        superseded = {other.file for other in manifest.engines if same_kind(other)} - {engine.file}
        files = {name: file for name, file in manifest.files.items() if name not in superseded}
        files[engine.file] = describe_file(folder / engine.file)
        engines = (*(other for other in manifest.engines if not same_kind(other)), engine)
        changed = msgspec.structs.replace(manifest, format_version=FORMAT_VERSION, engines=engines, files=files)
        write_file(folder / MANIFEST, to_json(changed))
        for name in superseded:
            (folder / name).unlink(missing_ok=True)


@contextmanager
def staging(out: PathLike, force: bool) -> Iterator[Path]:
    """Yield an empty folder beside `out`, and rename it into place if the block succeeds."""
    target = Path(out).resolve()
    with naming_failure(target):
        _replaceable_files(target, force)
    with workplace(target) as folder:
        folder.mkdir()
        yield folder
        # Again, since another export may have finished meanwhile.
        if old := _replaceable_files(target, force):
            _keep_foreign_files(target, folder, old)
            swap(folder, target)
        else:
            with suppress(FileNotFoundError):
                target.rmdir()
            folder.rename(target)


def _replaceable_files(target: Path, force: bool) -> set[str]:
    """The files of the bundle at `target`, if any. Raises unless it may be written."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return set()
    try:
        header = msgspec.json.decode((target / MANIFEST).read_bytes(), type=Header)
    except (OSError, ValueError, msgspec.DecodeError):
        header = None
    if header is None or header.format != FORMAT:
        raise VisionBridgeError(f"{target} exists and is not a bundle, so it is never replaced. Choose another --out.")
    if not force:
        raise VisionBridgeError(f"{target} already holds a bundle. Pass --force to replace it.")
    return {MANIFEST, ".lock", *header.files}


def _keep_foreign_files(old: Path, new: Path, ours: set[str]) -> None:
    for path in old.iterdir():
        if path.name in ours:
            continue
        if (new / path.name).exists():
            raise VisionBridgeError(f"{path} is not part of the old bundle, and would be overwritten. Move it away.")
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True)
        else:
            shutil.copy2(path, new / path.name, follow_symlinks=False)


def swap(new: Path, old: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    # With no atomic exchange, a kill between the renames leaves the old bundle whole under this name.
    aside = old.rename(old.with_name(f"{old.name}.previous-{uuid.uuid4().hex[:8]}"))
    try:
        new.rename(old)
    except OSError:
        aside.rename(old)
        raise
    shutil.rmtree(aside)
