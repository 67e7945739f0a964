"""Encodes a folder into shards with Ray Data. A shard appears whole or not at all, so a job can be run again."""

import hashlib
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import safe_open

from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.writing import remove_abandoned, write_file
from visionbridge.environment import require
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import Bridge, Encoder
from visionbridge.runtime.backends.table import BackendName, PrecisionName
from visionbridge.runtime.media.documents import name_of_file, with_pages
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.page_choice import PageChoice
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.requests import Options
from visionbridge.runtime.storage.bulk import NothingReadError, encode_to_file, name_of

UNREADABLE = "unreadable.json"


@dataclass(frozen=True)
class Summary:
    encoded: int
    kept: int
    """Images that an earlier run had encoded."""
    unreadable: dict[str, str]
    """The cause for each image that was skipped."""


class _Worker:
    def __init__(self, load: Callable[[], Encoder], options: Options, out: Path, job: str) -> None:
        self._encoder, self._options, self._out, self._job = load(), options, out, job

    def __call__(self, row: dict[str, bytes]) -> dict[str, str]:
        paths: dict[str, Path | Page] = pickle.loads(row["paths"])
        notes = {"job": self._job, "stamps": json.dumps({name: _stamp(path) for name, path in paths.items()})}
        shard = self._out / f"shard-{hashlib.sha256(json.dumps(list(paths)).encode()).hexdigest()[:20]}.safetensors"
        try:
            _, skipped = encode_to_file(self._encoder, paths, shard, self._options, True, notes)
        except NothingReadError as error:
            skipped = error.skipped
        return {"skipped": json.dumps(skipped)}


def encode_folder(
    bundle: PathLike,
    folder: PathLike,
    out: PathLike,
    workers: int = 1,
    backend: BackendName = "auto",
    precision: PrecisionName = "auto",
    *,
    shard_images: int = 256,
    cpus: float = 1,
    gpus: float = 0,
    max_tokens: int | None = None,
    reduction: str = "resize",
    prompt: str | None = None,
    threads: int | None = None,
    dpi: float | None = None,
) -> Summary:
    """Embeddings are named by each image's path within `folder`. Every node must see all three paths.

    Each page of a PDF or a TIFF counts as an image, and `dpi` is as in `load_pages`.
    """
    require("Ray Data", "ray")
    import ray

    bridge, folder, out = Bridge(bundle), Path(folder).absolute(), Path(out).absolute()
    if not folder.is_dir():
        raise VisionBridgeError(f"There is no folder {folder}.")
    options, manifest = bridge.options(max_tokens, reduction, prompt), bridge.manifest
    choice = PageChoice.parse(None, dpi)
    identity = manifest.files[manifest.variants["fp32"].weights].sha256, manifest.geometry, precision, options
    job = hashlib.sha256(repr((*identity, choice.dpi) if choice else identity).encode()).hexdigest()
    found = find_images([folder], videos=manifest.video is not None, pdfs=True)
    files = {name_of(path.relative_to(folder)): path for path in found}
    unlisted: dict[str, str] = {}
    paths = with_pages(files, choice, unlisted)
    done = _finished(out, job, files)
    waiting = [(name, path) for name, path in paths.items() if name not in done]
    shards = [
        {"paths": pickle.dumps(dict(waiting[i : i + shard_images]))} for i in range(0, len(waiting), shard_images)
    ]
    skipped: dict[str, str] = {}
    if shards:
        results = ray.data.from_items(shards, override_num_blocks=len(shards)).map(
            _Worker,
            fn_constructor_args=(
                partial(Encoder.load, bridge.bundle.location, backend, precision, threads=threads),
                options,
                out,
                job,
            ),
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=cpus,
            num_gpus=gpus,
        )
        for row in results.iter_rows():
            skipped |= json.loads(row["skipped"])
    write_file(out / UNREADABLE, json.dumps(unlisted | skipped, indent=1, sort_keys=True).encode())
    remove_abandoned(out, "shard-*")
    return Summary(len(waiting) - len(skipped), len(paths) - len(waiting), unlisted | skipped)


def _stamp(path: Path | Page) -> list[int] | None:
    if isinstance(path, Page):
        return list(path.document.stamp or ())
    try:
        found = path.stat()
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns]


def _finished(out: Path, job: str, paths: dict[str, Path]) -> set[str]:
    """The images and pages in whole shards. A shard with a file that has changed since is made again."""
    found = {}
    for shard in sorted(out.glob("shard-*.safetensors")):
        with safe_open(shard, "numpy") as file:
            found[shard] = file.metadata() or {}
        if found[shard].get("job") != job:
            raise VisionBridgeError(f"{out} holds shards of another bundle or other settings. Choose another folder.")
    done: set[str] = set()
    for shard, notes in found.items():
        names, stamps = json.loads(notes["grids"]), json.loads(notes["stamps"])
        files = {name: name if name in paths else name_of_file(name) for name in names}
        changed = [file for name, file in files.items() if file in paths and _stamp(paths[file]) != stamps[name]]
        if not changed:
            done |= set(names)
        elif gone := set(files.values()) - set(paths):
            raise VisionBridgeError(f"{changed[0]} has changed, but {shard} cannot be made again without {min(gone)}.")
        else:
            shard.unlink()
    return done
