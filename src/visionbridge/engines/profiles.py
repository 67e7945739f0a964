"""Optimization profiles, from limits in the user's terms: tiles and image tokens."""

import math
from collections.abc import Mapping, Sequence

from visionbridge.bundle.batches import Shape, Shapes
from visionbridge.bundle.manifest import Manifest, Profile
from visionbridge.errors import VisionBridgeError
from visionbridge.geometry.rule import Rule

_ITEMS = 32
_PROJECTOR_BATCH, _PROJECTOR_TOKENS, _USUAL_TOKENS = 8, 4096, 576
_BATCH_PIXELS = 2**23
"""A batch takes about this many pixels, or the largest image if that has more."""
_SHORTEST_PROFILE, _PROFILE_STEP, _USUAL_INSTRUCTION = 256, 4, 16
_SHRINKING_MARGIN, _FEWEST_TOKENS = 0.95, 64


def make_profiles(manifest: Manifest, max_batch: int | None, max_tokens: int | None) -> tuple[Profile, ...]:
    """A tower takes `max_batch` items, or `max_tokens` tokens, in one batch; a larger batch is split at run time.

    A projector alone takes `max_batch` items of up to `max_tokens` tokens each.
    """
    for option, value in ("--max-batch", max_batch), ("--max-tokens", max_tokens):
        if value is not None and value < 1:
            raise VisionBridgeError(f"{option} must be at least 1, not {value}.")
    rule = manifest.geometry
    if rule is None:
        width, tokens = int(manifest.inputs[0].shape[2]), max_tokens or _PROJECTOR_TOKENS
        largest = max_batch or _PROJECTOR_BATCH, tokens, width
        return (Profile((1, 1, width), (1, min(_USUAL_TOKENS, tokens), width), largest),)
    if (patches := rule.most_patches()) is not None:
        return _native(manifest, rule, patches, max_batch or _ITEMS, max_tokens)

    limits, per_tile = (
        [] if max_batch is None else [max_batch],
        int(manifest.output.shape[1]) // (1 + manifest.deepstack),
    )
    if max_tokens is not None:
        if max_tokens < per_tile:
            raise VisionBridgeError(f"--max-tokens is {max_tokens}, but one tile has {per_tile}.")
        limits.append(max_tokens // per_tile)
    batch, usual = min(limits, default=_ITEMS), rule.usual_tiles()
    length = manifest.instruction.longest if manifest.instruction else 0
    sizes = {"batch": (1, min(usual, batch), batch), "length": (1, min(_USUAL_INSTRUCTION, length), length)}
    return (_profile(manifest, sizes),)


def _native(
    manifest: Manifest, rule: Rule, patches: int, max_batch: int, max_tokens: int | None
) -> tuple[Profile, ...]:
    """A context's memory follows the product of its profile's maxima, so longer items come in smaller batches."""
    budget = max_tokens or max(patches, _BATCH_PIXELS // math.prod(rule.tile))
    if manifest.video is not None:  # a pair of frames has twice the merged patches of its embeddings
        patches = max(patches, rule.frames_in_item * (manifest.video.geometry.most_patches() or 0))
    lengths = [min(patches, budget)]
    while lengths[0] // _PROFILE_STEP >= _SHORTEST_PROFILE:
        lengths.insert(0, lengths[0] // _PROFILE_STEP)
    profiles = []
    for batch, tokens in {min(budget // tokens, max_batch): tokens for tokens in lengths}.items():
        usual = -(-tokens // 2)
        sizes = {"batch": (1, 1, batch), "tokens": (1, usual, tokens)}
        sizes |= {axis: (1, *lengths) for axis, lengths in rule.table_axes(tokens).items()}
        profiles.append(_profile(manifest, sizes))
    return tuple(profiles)


def _profile(manifest: Manifest, sizes: Mapping[str, tuple[int, int, int]]) -> Profile:
    """`sizes` has the smallest, usual and largest length of each symbolic axis."""
    (smallest, usual, largest), *others = (
        zip(*(sizes[axis] if isinstance(axis, str) else [axis] * 3 for axis in spec.shape), strict=True)
        for spec in manifest.inputs
    )
    tables = {spec.name: Profile(a, b, c) for spec, (a, b, c) in zip(manifest.inputs[1:], others, strict=True)}
    return Profile(smallest, usual, largest, tables)


def shrink_profiles(manifest: Manifest, profiles: tuple[Profile, ...], share: float) -> tuple[Profile, ...] | None:
    """Profiles whose unfused attention takes about this share of the memory. None if there are none smaller.

    The batch is lowered first, since a larger one is only split. Then the tokens, which bounds an image's size.
    """
    rule, (batch, tokens) = manifest.geometry, profiles[-1].largest[:2]
    room, is_tiled = batch * share * _SHRINKING_MARGIN, rule is not None and not rule.is_native
    if is_tiled:
        return make_profiles(manifest, max(int(room), 1), None) if batch > 1 else None
    batch, tokens = max(int(room), 1), tokens if batch > 1 else int(tokens * math.sqrt(room))
    if tokens < _FEWEST_TOKENS:
        return None
    return make_profiles(manifest, *((batch, tokens) if manifest.geometry is None else (None, batch * tokens)))


def describe_limits(profiles: Sequence[Profile]) -> str:
    """Such as `32 x 256 tokens (210 MiB) or 8 x 1024 tokens (230 MiB)`."""
    limits = []
    for profile in profiles:
        largest = profile.largest
        limit = f"{largest[0]} tiles" if len(largest) == 4 else f"{largest[0]} x {largest[1]} tokens"
        limits.append(limit if profile.memory is None else f"{limit} ({profile.memory / 2**20:,.0f} MiB)")
    return " or ".join(limits)


def largest_shapes(profile: Profile) -> Shapes:
    return Shapes(profile.largest, tuple((name, table.largest) for name, table in profile.tables.items()))


def find_profile(profiles: Mapping[int, Profile], item: Shape) -> int | None:
    """The index of the profile that takes the largest batch of items of this shape, if any takes them."""
    fitting = [
        index
        for index, profile in profiles.items()
        if all(
            low <= size <= high for low, size, high in zip(profile.smallest[1:], item, profile.largest[1:], strict=True)
        )
    ]
    return max(fitting, key=lambda index: profiles[index].largest[0], default=None)


def batch_of(profiles: Mapping[int, Profile], item: Shape) -> int:
    """How many items of this shape go into one batch, which may be none."""
    index = find_profile(profiles, item)
    return 0 if index is None else profiles[index].largest[0]


def require_profile(profiles: Mapping[int, Profile], item: Shape, rebuild: str | None) -> int:
    """As `find_profile`, but it raises. `rebuild` is the command that builds the engine, if there is one."""
    if (index := find_profile(profiles, item)) is not None:
        return index
    most = max(profile.largest[1] for profile in profiles.values())
    fixes = ["pass a smaller max_tokens to `encode`"] * (len(item) > 2)
    fixes += [f"run: {rebuild} --max-tokens {item[0]}"] * (rebuild is not None)
    raise VisionBridgeError(
        f"One batch takes up to {most} tokens, and this input has {item[0]}. To encode it, {', or '.join(fixes)}"
    )
