"""Where a checkpoint's files are: in a folder, or on the hub."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Origin, Source
from visionbridge.bundle.writing import write_file
from visionbridge.checkpoints.model_types import corrected_settings
from visionbridge.environment import cache_dir
from visionbridge.errors import NoSourceError, VisionBridgeError, summary

if TYPE_CHECKING:
    from visionbridge.checkpoints.tensors import Place

ADAPTER_CONFIG = "adapter_config.json"
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json"
# The files by which each kind of folder is known, and what it is called.
_KINDS = {
    "model": (("config.json",), "a transformers model"),
    "adapter": ((ADAPTER_CONFIG,), "a PEFT adapter"),
    "model or adapter": (("config.json", ADAPTER_CONFIG), "a transformers model"),
    "processor": (("processor_config.json", "preprocessor_config.json"), "a transformers processor"),
}


@dataclass(frozen=True)
class Checkpoint:
    location: str
    """A hub id, or a folder's absolute path."""
    revision: str | None = None
    """For the hub, the commit that every file is taken from."""
    trust_remote_code: bool = False

    @classmethod
    def find(
        cls, model: PathLike, revision: str | None = None, trust_remote_code: bool = False, kind: str = "model"
    ) -> "Checkpoint":
        name, (files, title) = os.fspath(model), _KINDS[kind]
        if Path(name).is_dir():
            if not any((Path(name) / file).is_file() for file in files):
                hint = " Name it with --adapter, beside its base model." * (Path(name) / ADAPTER_CONFIG).is_file()
                raise VisionBridgeError(f"The folder {name} is not {title}: it has no {files[0]}.{hint}")
            return cls(str(Path(name).resolve()), None, trust_remote_code)
        try:
            return cls(name, _commit(name, revision, files), trust_remote_code)
        except Exception as error:  # the hub, HTTP and the file system each have their own
            raise VisionBridgeError(
                f"Unknown model {name!r}: it is not a folder, and the hub did not give its {files[0]} "
                f"({summary(error)})"
            ) from error

    @classmethod
    def of(
        cls, bundle: Bundle, instead: PathLike | None, option: str, trust_remote_code: bool = False, part: str = ""
    ) -> "Checkpoint":
        """The checkpoint that a bundle, or a part of it, came from, unless the user named one `instead`."""
        kind = part if part in _KINDS else "model"
        if instead is None and (origin := _origin(bundle, part)).kind == "hub":
            return cls.find(origin.name, origin.revision, trust_remote_code, kind)
        return cls.find(instead or locate_part(bundle, part, option), None, trust_remote_code, kind)

    @classmethod
    def adapter_of(cls, bundle: Bundle, instead: PathLike | None) -> "Checkpoint | None":
        if instead is None and "adapter" not in bundle.manifest.source.parts:
            return None
        return cls.of(bundle, instead, "--adapter", part="adapter")

    @property
    def has_tokenizer(self) -> bool:
        """Without one of these files transformers makes a tokenizer that has no words, and raises nothing."""
        return any(map(self.file, _VOCABULARIES))

    @property
    def is_folder(self) -> bool:
        return self.revision is None

    @property
    def origin(self) -> Origin:
        return (
            Origin("folder", Path(self.location).name)
            if self.is_folder
            else Origin("hub", self.location, self.revision)
        )

    def remember_for(self, bundle: Bundle, part: str = "") -> None:
        if self.is_folder:
            remember(bundle, part, self.location)

    def file(self, name: str) -> Path | None:
        """A file of the checkpoint, downloaded if need be. None if it has no such file."""
        if self.is_folder:
            path = Path(self.location) / name
            return path if path.is_file() else None
        with self.reading(name), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.location, name, revision=self.revision))
        return None

    def load(self, loader: Any, what: str, **options: object) -> Any:
        with self.reading(what):
            # An explicit False, or transformers would offer at the terminal to run the checkpoint's code.
            return loader.from_pretrained(
                self.location, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.file(name)
        with self.reading(name):
            return {} if path is None else dict(json.loads(path.read_bytes()))

    def settings(self) -> dict[str, Any]:
        """config.json, read without building the config, which may need the checkpoint's own code."""
        with self.reading("config.json"):
            return dict(PreTrainedConfig.get_config_dict(self.location, revision=self.revision)[0])

    def model_type(self) -> str:
        config = corrected_settings(saved := self.settings()) or saved
        if not (kind := config.get("model_type", "timm_wrapper" * ("pretrained_cfg" in config))):
            raise VisionBridgeError(
                f"The config.json of {self.location} has no model_type, so transformers cannot load it."
            )
        return str(kind)

    def config(self) -> PreTrainedConfig:
        if (settings := corrected_settings(self.settings())) is not None:
            with self.reading("config.json"):
                return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return self.load(AutoConfig, "config.json")

    def places(self, stored: dict[str, "Place"]) -> dict[str, "Place"]:
        """The model's tensors under names that transformers takes, from those in its files."""
        return stored

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except VisionBridgeError:
            raise
        except Exception as error:  # transformers raises every kind on a checkpoint that it cannot use
            cause = summary(error)
            if "trust_remote_code" in str(error):
                cause = "it needs the checkpoint's own code. Pass --trust-remote-code if you trust that."
            raise VisionBridgeError(f"Cannot load {what} of {self.location}: {cause}") from error


def _commit(name: str, revision: str | None, files: tuple[str, ...]) -> str:
    """The commit on the hub that has the first of these files, or else one of the others."""
    try:
        return Path(hf_hub_download(name, files[0], revision=revision)).parent.name
    except EntryNotFoundError:
        if len(files) == 1:
            raise
        return _commit(name, revision, files[1:])


def remember(bundle: Bundle, part: str, path: PathLike) -> None:
    """A bundle holds no path, so that it can be shared. This user's cache notes the path instead."""
    with suppress(VisionBridgeError):  # without the note, the path is asked for
        write_file(_note(bundle, part), os.fsencode(path))


def locate_part(bundle: Bundle, part: str, option: str) -> str:
    """The path that this export noted or, for a copy of the bundle, the only one that an equal export did."""
    own, origin = _note(bundle, part), _origin(bundle, part)
    notes = [own] if own.exists() else [own.with_suffix(""), *own.parent.glob(f"{own.stem}.*")]
    paths = set()
    for note in notes:
        with suppress(OSError):
            paths.add(os.fsdecode(note.read_bytes()))
    if len(paths) == 1 and Path(path := paths.pop()).exists():
        return path
    cause = f"which may be any of {', '.join(sorted(paths))}" if paths else "which cannot be found from here"
    raise NoSourceError(
        f"The bundle came from the {'loaded model' if origin.kind == 'memory' else origin.kind} {origin.name!r}, "
        f"{cause}. Name it with {option}."
    )


def _origin(bundle: Bundle, part: str) -> Origin | Source:
    return bundle.manifest.source.parts[part] if part else bundle.manifest.source


def _note(bundle: Bundle, part: str) -> Path:
    """Fine-tunes with a frozen tower give equal bundles. The time that the weights were written tells them apart."""
    manifest = bundle.manifest
    weights = manifest.variants["fp32"].weights
    written = file.stat().st_mtime_ns if (file := bundle.folder / weights).is_file() else 0  # or it is still on the hub
    sums = [manifest.files[name].sha256 for name in (manifest.probes, weights)]
    digest = hashlib.sha256("/".join([manifest.source.name, *sums]).encode()).hexdigest()[:32]
    return cache_dir() / "sources" / f"{digest}{part}.{written}"
