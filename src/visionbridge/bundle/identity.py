"""Which tower a bundle holds, so that one model's embeddings are not given to another."""

from visionbridge.bundle.manifest import Manifest

DIGITS = 32


def tower_id(manifest: Manifest) -> str | None:
    """The same for every precision and engine. None while export has yet to record the files."""
    variant = manifest.variants["fp32"]
    if variant.graph not in manifest.files:
        return None
    return "".join(manifest.files[name].sha256[: DIGITS // 2] for name in (variant.weights, variant.graph))
