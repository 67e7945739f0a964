"""Where a checkpoint's files are: in a folder, or on the hub."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, PreTrainedConfig

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.writing import write_file
from visionbridge.environment import cache_dir
from visionbridge.errors import NoSourceError, VisionBridgeError, summary


@dataclass(frozen=True)
class Checkpoint:
    location: str
    """A hub id, or a folder's absolute path."""
    revision: str | None = None
    """For the hub, the commit that every file is taken from."""
    trust_remote_code: bool = False

    @classmethod
    def find(cls, model: PathLike, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        name = os.fspath(model)
        if Path(name).is_dir():
            if not (Path(name) / "config.json").is_file():
                raise VisionBridgeError(f"The folder {name} is not a transformers model: it has no config.json.")
            return cls(str(Path(name).resolve()), None, trust_remote_code)
        try:
            config = hf_hub_download(name, "config.json", revision=revision)
        except Exception as error:  # the hub, HTTP and the file system each have their own
            raise VisionBridgeError(
                f"Unknown model {name!r}: it is not a folder, and the hub did not give its config.json "
                f"({summary(error)})"
            ) from error
        return cls(name, Path(config).parent.name, trust_remote_code)

    @classmethod
    def of(cls, bundle: Bundle, instead: PathLike | None, option: str, trust_remote_code: bool = False) -> "Checkpoint":
        """The checkpoint that a bundle came from, unless the user named one `instead`, with `option`."""
        source = bundle.manifest.source
        if instead is not None:
            return cls.find(instead, None, trust_remote_code)
        if source.kind == "hub":
            return cls.find(source.name, source.revision, trust_remote_code)
        with suppress(OSError):
            folder = os.fsdecode(_note(bundle).read_bytes())
            if Path(folder).is_dir():
                return cls.find(folder, None, trust_remote_code)
        raise NoSourceError(
            f"The bundle came from the {'folder' if source.kind == 'folder' else 'loaded model'} {source.name!r}, "
            f"which cannot be found from here. Name its folder or hub id with {option}."
        )

    @property
    def is_folder(self) -> bool:
        return self.revision is None

    def remember_for(self, bundle: Bundle) -> None:
        """A bundle holds no path, so that it can be shared. This user's cache notes the folder instead."""
        if self.is_folder:
            with suppress(VisionBridgeError):  # without the note, the folder is asked for
                write_file(_note(bundle), os.fsencode(self.location))

    def file(self, name: str) -> Path | None:
        """A file of the checkpoint, downloaded if need be. None if it has no such file."""
        if self.is_folder:
            path = Path(self.location) / name
            return path if path.is_file() else None
        with self.reading(name), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.location, name, revision=self.revision))
        return None

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        with self.reading(what):
            # An explicit False, or transformers would offer at the terminal to run the checkpoint's code.
            return loader.from_pretrained(
                self.location, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )

    def model_type(self) -> str:
        """Read without building the config, which may need the checkpoint's own code."""
        with self.reading("config.json"):
            return str(PreTrainedConfig.get_config_dict(self.location, revision=self.revision)[0].get("model_type"))

    def config(self) -> Any:
        return self.load(AutoConfig, "config.json")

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


def _note(bundle: Bundle) -> Path:
    manifest = bundle.manifest
    parts = [
        manifest.source.name,
        *(manifest.files[n].sha256 for n in (manifest.probes, manifest.variants["fp32"].weights)),
    ]
    return cache_dir() / "sources" / hashlib.sha256("/".join(parts).encode()).hexdigest()[:32]
