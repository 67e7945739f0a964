"""What the adapters for serving stacks share: which pairings would be wrong, and the stacks' own formats."""

from collections.abc import Sequence

import numpy as np

from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.prompting.messages import Messages
from visionbridge.runtime.prompting.video import item_times


def prompt_text(bridge: Bridge, given: str | Messages) -> str:
    return given if isinstance(given, str) else bridge.render_messages(given)


def require_plain_sequence(bridge: Bridge, route: str, instead: str) -> None:
    """For a route that gives an LLM one embedding for each token, flat positions and causal attention."""
    layout = bridge.text.layout
    needs = {
        "positions in two dimensions (M-RoPE), and would get flat ones": layout.positions != "flat",
        "attention in both directions over its images, and would get causal attention": layout.attention != "causal",
        "its images by cross-attention": layout.place == "cross_attention",
        "DeepStack embeddings, which would be dropped": bridge.manifest.deepstack > 0,
        "its projector to embed some tokens, and their ids in every layer": bridge.manifest.source.family == "gemma3n",
    }
    if need := next((need for need, needed in needs.items() if needed), None):
        raise VisionBridgeError(f"This model would be wrong through {route}: it needs {need}. {instead}")


def require_family(bridge: Bridge, families: Sequence[str], route: str, instead: str) -> None:
    if (family := bridge.manifest.source.family) not in families:
        raise VisionBridgeError(f"A {family} model cannot be served through {route}. {instead}")


def with_deepstack(image: ImageFeatures) -> np.ndarray:
    """`[tokens, hidden]`, with each layer's DeepStack embeddings appended on the last axis."""
    embeddings = to_numpy(image.embeddings)
    return embeddings if image.deepstack is None else np.concatenate([embeddings, *to_numpy(image.deepstack)], axis=-1)


def patch_grid(bridge: Bridge, image: ImageFeatures) -> list[int] | None:
    """Items in time, and rows and columns of patches, from which a stack works out M-RoPE. None without M-RoPE."""
    rule = bridge.manifest.geometry
    if bridge.text.layout.positions != "mrope" or rule is None or (grid := rule.patch_grid(*image.grid)) is None:
        return None
    if image.kept is not None:
        raise VisionBridgeError(
            "This stack places embeddings on a whole grid, so selected ones would get wrong positions."
        )
    video = bridge.text.video
    return [1 if video is None or not image.is_video else len(item_times(video, image)), *grid]


def kind_of(image: ImageFeatures) -> str:
    return "video" if image.is_video else "image"


def by_kind(images: Sequence[ImageFeatures]) -> dict[str, list[ImageFeatures]]:
    """The images and the videos, each in order. A kind of which there is none is left out."""
    kinds: dict[str, list[ImageFeatures]] = {}
    for image in images:
        kinds.setdefault(kind_of(image), []).append(image)
    return kinds
