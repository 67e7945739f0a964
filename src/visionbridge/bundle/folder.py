"""Opening a bundle and checking its files. Nothing here writes."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from visionbridge.bundle.hub import HubFolder, is_on_hub
from visionbridge.bundle.limits import Limit, with_earlier_limits
from visionbridge.bundle.manifest import (
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    File,
    Header,
    Manifest,
    Precision,
    Variant,
)
from visionbridge.errors import UnavailableError, VisionBridgeError

PathLike = str | os.PathLike[str]


def located(bundle: PathLike) -> str:
    """As `Bundle.location`, without opening it."""
    return os.fspath(bundle) if is_on_hub(bundle) else str(Path(bundle).absolute())


def describe_file(path: Path) -> File:
    with path.open("rb") as stream:
        return File(path.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest())


def _damaged(folder: Path, cause: str) -> VisionBridgeError:
    return VisionBridgeError(f"The bundle {folder} is damaged: {cause}. Copy it again, or export it again.")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    hub: HubFolder | None = None
    """Where any file that is not in `folder` yet comes from."""

    @classmethod
    def open(cls, path: PathLike) -> "Bundle":
        folder, hub = Path(path).absolute(), HubFolder.parse(os.fspath(path)) if is_on_hub(path) else None
        if hub is not None:
            file = hub.download(MANIFEST)
            folder, hub = file.parent, hub.pinned_by(file)
        try:
            text = (folder / MANIFEST).read_bytes()
            header = msgspec.json.decode(text, type=Header)
            if header.format != FORMAT:
                raise VisionBridgeError(f"{folder} is not a bundle: its {MANIFEST} is another program's.")
            if header.format_version > FORMAT_VERSION:
                raise VisionBridgeError(
                    f"The bundle {folder} has format version {header.format_version}, and this visionbridge reads "
                    f"up to {FORMAT_VERSION}. Upgrade visionbridge."
                )
            manifest = msgspec.json.decode(text, type=Manifest)
            if manifest.format_version < 3:
                manifest = with_earlier_limits(manifest)
            manifest.check()
        except OSError as error:
            cause = f"cannot read its {MANIFEST} ({error.strerror})" if folder.is_dir() else "there is no such folder"
            raise VisionBridgeError(f"{folder} is not a bundle: {cause}.") from error
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise _damaged(folder, f"{MANIFEST} is not valid ({error})") from error
        return cls(folder, manifest, hub)

    @property
    def location(self) -> str:
        """What opens this very bundle again, also from another working directory."""
        return str(self.hub or self.folder)

    @property
    def quoted(self) -> str:
        """The folder as one word of a shell command."""
        return shlex.quote(str(self.folder))

    def variant(self, precision: Precision) -> Variant:
        if precision not in self.manifest.variants:
            raise UnavailableError(
                f"The bundle has no {precision} variant (it has {', '.join(self.manifest.variants)}). "
                f"Export it again with --precision {precision}."
            )
        return self.manifest.variants[precision]

    def limits(self, precision: Precision) -> tuple[Limit, ...]:
        """Those that its variant records. There are none where a backend makes the precision from the FP32 graph."""
        return self.manifest.variants[precision].limits if precision in self.manifest.variants else ()

    def path(self, name: str) -> Path:
        """The path of a listed file, once it is known to be there with the right size."""
        if name not in self.manifest.files:
            raise _damaged(self.folder, f"{MANIFEST} has no checksum for {name}")
        path, expected = self.folder / name, self.manifest.files[name].size
        if self.hub is not None and not path.is_file():
            self.hub.download(name)
        if not path.is_file():
            raise _damaged(self.folder, f"{name} is missing")
        if (size := path.stat().st_size) != expected:
            raise _damaged(self.folder, f"{name} has {size} bytes instead of {expected}")
        return path

    def checked(self, name: str) -> Path:
        """The path of a listed file, once its checksum has been compared."""
        path = self.path(name)
        if describe_file(path) != self.manifest.files[name]:
            raise _damaged(self.folder, f"{name} does not match its checksum")
        return path
