"""What the adapters for serving stacks share: which pairings would be wrong, and rows in the form that they take."""

from collections.abc import Sequence

import numpy as np

from visionbridge.bundle.rules import Area
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.arrays import to_numpy


def require_plain_sequence(bridge: Bridge, route: str, instead: str) -> None:
    """For a route that gives an LLM one embedding for each token, flat positions and causal attention."""
    layout = bridge.text.layout
    needs = {
        "positions in two dimensions (M-RoPE), and would get flat ones": layout.positions != "flat",
        "attention in both directions over its images, and would get causal attention": layout.attention != "causal",
        "its images by cross-attention": layout.place == "cross_attention",
        "DeepStack rows, which would be dropped": bridge.manifest.deepstack > 0,
    }
    if need := next((need for need, needed in needs.items() if needed), None):
        raise VisionBridgeError(f"This model would be wrong through {route}: it needs {need}. {instead}")


def require_family(bridge: Bridge, families: Sequence[str], route: str, instead: str) -> None:
    if (family := bridge.manifest.source.family) not in families:
        raise VisionBridgeError(f"A {family} model cannot be served through {route}. {instead}")


def wide_rows(image: ImageFeatures) -> np.ndarray:
    """`[tokens, hidden]`, with each layer's DeepStack rows appended on the last axis."""
    rows = to_numpy(image.embeddings)
    return rows if image.deepstack is None else np.concatenate([rows, *to_numpy(image.deepstack)], axis=-1)


def patch_grid(bridge: Bridge, image: ImageFeatures) -> list[int] | None:
    """Frames, and rows and columns of patches, from which a stack works out M-RoPE positions. None without M-RoPE."""
    rule = bridge.manifest.geometry
    if bridge.text.layout.positions != "mrope" or not isinstance(rule, Area):
        return None
    if image.kept is not None:
        raise VisionBridgeError("This stack places rows on a whole grid, so selected ones would get wrong positions.")
    return [1, image.grid[0] * rule.merge, image.grid[1] * rule.merge]
