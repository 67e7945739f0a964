"""Which tower a bundle holds, so that one model's embeddings are not given to another."""

from visionbridge.bundle.manifest import Manifest

DIGITS = 32


def tower_id(manifest: Manifest) -> str:
    """The same for every precision and engine. A bundle of format 1 or 2 is known only by its files."""
    if manifest.tower is not None:
        return manifest.tower
    variant = manifest.variants["fp32"]
    return "".join(manifest.files[name].sha256[: DIGITS // 2] for name in (variant.weights, variant.graph))
