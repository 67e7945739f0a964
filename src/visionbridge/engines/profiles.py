"""Optimization profiles, from limits in the user's terms: tiles and image tokens."""

import math

from visionbridge.bundle.manifest import Manifest, Profile, Tiles
from visionbridge.errors import VisionBridgeError

_TILES, _USUAL_IMAGES = 32, 8
_PROJECTOR_BATCH, _PROJECTOR_TOKENS, _USUAL_TOKENS = 8, 4096, 576


def make_profiles(manifest: Manifest, max_batch: int | None, max_tokens: int | None) -> tuple[Profile, ...]:
    """A tower takes `max_batch` tiles, or `max_tokens` rows, in one pass; a larger batch is split at run time.

    A projector alone takes `max_batch` items of up to `max_tokens` tokens each.
    """
    for option, value in ("--max-batch", max_batch), ("--max-tokens", max_tokens):
        if value is not None and value < 1:
            raise VisionBridgeError(f"{option} must be at least 1, not {value}.")
    shape, rule = manifest.inputs[0].shape, manifest.geometry
    if rule is None:
        width, tokens = int(shape[2]), max_tokens or _PROJECTOR_TOKENS
        largest = max_batch or _PROJECTOR_BATCH, tokens, width
        return (Profile((1, 1, width), (1, min(_USUAL_TOKENS, tokens), width), largest),)

    limits = [] if max_batch is None else [max_batch]
    if max_tokens is not None:
        if max_tokens < manifest.rows_per_tile:
            raise VisionBridgeError(f"--max-tokens is {max_tokens}, but one tile has {manifest.rows_per_tile}.")
        limits.append(max_tokens // manifest.rows_per_tile)
    batch, usual = min(limits, default=_TILES), _USUAL_IMAGES
    if isinstance(rule, Tiles) and rule.split and rule.longest_edge is not None:
        across = math.ceil(rule.longest_edge / rule.tile[0])
        usual = across * math.ceil(across * 3 / 4) + 1  # one 4:3 photo
    tile = tuple(map(int, shape[1:]))
    return (Profile((1, *tile), (min(usual, batch), *tile), (batch, *tile)),)


def find_profile(profiles: tuple[Profile, ...], item: tuple[int, ...]) -> int | None:
    """The index of the profile that takes the largest batch of inputs of this shape, if any takes them."""
    fitting = [
        index
        for index, profile in enumerate(profiles)
        if all(
            low <= size <= high for low, size, high in zip(profile.smallest[1:], item, profile.largest[1:], strict=True)
        )
    ]
    return max(fitting, key=lambda index: profiles[index].largest[0], default=None)
