"""A bundle on the Hugging Face hub. Each file is downloaded when it is first needed, into the hub's own cache."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from visionbridge.errors import VisionBridgeError, summary

# `pathlib` makes one slash of the two.
_PREFIX = re.compile(r"hf://?")
_ADDRESS = re.compile(r"hf://?([\w.-]+/[\w.-]+)(?:@([^/]+))?((?:/\w[\w.-]*)*)/?")


def is_on_hub(location: object) -> bool:
    return _PREFIX.match(str(location)) is not None


@dataclass(frozen=True)
class HubFolder:
    repository: str
    revision: str | None
    subfolder: str

    @classmethod
    def parse(cls, address: str) -> "HubFolder":
        if (match := _ADDRESS.fullmatch(address)) is None:
            raise VisionBridgeError(f"A bundle on the hub is hf://owner/name[@revision][/folder], not {address!r}.")
        return cls(match[1], match[2], match[3].lstrip("/"))

    def __str__(self) -> str:
        return f"hf://{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.subfolder}".rstrip("/")

    def pinned_by(self, file: Path) -> "HubFolder":
        """At the commit that a downloaded file is from, so that a push cannot mix two bundles' files."""
        return replace(self, revision=file.parents[len(Path(self.subfolder).parts)].name)

    def download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(self.repository, name, subfolder=self.subfolder or None, revision=self.revision)
            )
        except Exception as error:  # the hub, HTTP and the file system each have their own
            raise VisionBridgeError(
                f"Cannot get {name} of the bundle {self}: {summary(error).rstrip('.')}. A private one needs HF_TOKEN."
            ) from error
