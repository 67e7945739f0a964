"""What `verify` finds."""

from typing import Any

import msgspec
from msgspec import Struct

from visionbridge.bundle.manifest import GateResult, Origin, Precision
from visionbridge.errors import GateError


class Answer(Struct):
    question: str
    reference: str
    ours: str


class ImageResult(Struct):
    name: str
    rows: GateResult
    grid: tuple[int, int]
    token_errors: dict[int, list[float]]
    """For each tile that was compared, each token's 1 - cosine. Kept only for a page."""
    answers: list[Answer]
    whole: bool = False
    """The image was one item, and `grid` counts its tokens."""
    views: list[tuple[int, int]] = []
    """If the image was views of different sizes, each one's rows and columns of tokens."""


class VideoResult(ImageResult):
    """`grid` is one frame's, and `token_errors` has an entry for each frame, or pair of frames, that a page shows."""

    timestamps: list[float] = []
    """The second of each frame that was compared."""
    frames: int = 0
    """How many frames `encode` takes of the video."""


class LayerResult(Struct):
    name: str
    error: float | None
    """1 - mean cosine. None if the values are not finite, or of another shape."""
    diverges: bool


class VariantResult(Struct):
    backend: str
    precision: Precision
    description: str
    gates: list[GateResult]
    """In the order of the stages: pixels, prompt, embeddings and answers for images, the same for video, and probes."""
    images: list[ImageResult] = []
    layers: list[LayerResult] = []
    fault: str | None = None
    """The first stage that fails, and for embeddings the first block that diverges."""
    videos: list[VideoResult] = []


class Report(Struct):
    bundle: str
    source: str
    variants: list[VariantResult]
    notes: list[str]
    pictures: list[list[bytes]] = []
    """For each image, JPEGs of its grid of tiles, if it has one, and of its last tile. Kept only for a page."""
    sha256: str = ""
    """Of the bundle's manifest, which holds the checksum of every other file."""
    revision: str | None = None
    parts: dict[str, Origin] = {}
    """Any adapter, encoder, projector or borrowed processor that the bundle was compared with."""
    producer: str = ""
    """The release that exported the bundle."""
    versions: dict[str, str] = {}
    """Of the packages that took part in this check."""
    probes_only: bool = False
    frames: list[list[tuple[list[float], bytes]]] = []
    """For a few frames or pairs of each video, their times and a JPEG. Kept only for a page."""

    def facts(self) -> list[tuple[str, str]]:
        """What was compared with what, for people to read."""
        sources = [("Source", self.source, self.revision)]
        sources += [(role.capitalize(), part.name, part.revision) for role, part in self.parts.items()]
        return [
            ("Bundle", f"{self.bundle}, from {self.producer}"),
            ("SHA-256", self.sha256),
            *((role, f"{name} at {revision}" if revision else name) for role, name, revision in sources),
            ("Versions", ", ".join(f"{name} {version}" for name, version in self.versions.items())),
        ]

    @property
    def passed(self) -> bool:
        return all(gate.passed for variant in self.variants for gate in variant.gates)

    def check(self) -> None:
        """Raise `GateError`, naming each fault, unless every gate passed."""
        if not self.passed:
            raise GateError(" ".join(f"{v.precision} on {v.backend}: {v.fault}" for v in self.variants if v.fault))

    def to_dict(self) -> dict[str, Any]:
        data = {"passed": self.passed, **msgspec.to_builtins(msgspec.structs.replace(self, pictures=[], frames=[]))}
        del data["pictures"], data["frames"]
        for image in (image for variant in data["variants"] for image in variant["images"] + variant["videos"]):
            del image["token_errors"]
        return data
