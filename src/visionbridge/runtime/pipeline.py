"""The steps of `Encoder.encode`, which are the same on every backend. docs/architecture.md walks through them."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Manifest
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.batching import BatchKey, find_repeats, in_parallel, split_items, windows
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.postprocess.ordering import in_llm_order, joined_items
from visionbridge.runtime.postprocess.reduction import reduce
from visionbridge.runtime.requests import ImageRequest, Options, geometry_of
from visionbridge.runtime.session import PlannedImage, Session, Window
from visionbridge.runtime.video_requests import Flattened, Request


class Encoded(NamedTuple):
    features: list[ImageFeatures]
    """For the caller: one for each request, in order."""
    to_store: dict[Hashable, ImageFeatures]
    """Copies for the cache. On a GPU they are complete only once the session has ended."""


@dataclass(frozen=True)
class _TowerOutput:
    """One image's part of the tower's output. It leaves the request behind, so that the image can be freed."""

    key: Hashable | None
    manifest: Manifest
    options: Options
    plan: PreprocessingPlan
    parts: list[Array]


def encode_all(session: Session, requests: Iterable[Request], cache: FeatureCache, on_device: bool = False) -> Encoded:
    """Images and videos. A video's frames take the same way as images do, and are joined at the end."""
    flattened = Flattened(requests)
    images, to_store = encode_requests(session, flattened.images(), cache, on_device)
    keep = partial(session.copy, on_device=True) if on_device else np.asarray
    return Encoded(flattened.gathered(images, keep), to_store)


def encode_requests(
    session: Session, requests: Iterable[ImageRequest], cache: FeatureCache, on_device: bool = False
) -> Encoded:
    """Requests are read only as they are needed, so the memory for pixels does not grow with their number."""
    # Look up. An image that is in the cache goes through the next steps untouched, which keeps the order.
    looked_up = ((cache.capacity and cache.get(request.key)) or request for request in requests)

    # Plan: decode each image, and apply the geometry rule to its size, on several threads.
    planned = _planned(session, looked_up)

    # Group a few images, and run the tower on them. A GPU works on one group while the next is being prepared.
    groups = _in_groups(session, planned)
    outputs = deque(output for group in groups for output in _run_group(session, group, cache.capacity > 0))

    # Finish: wait for the tower, and postprocess each output, which is then dropped.
    session.finish()
    keys = [output.key if isinstance(output, _TowerOutput) else None for output in outputs]
    is_new = [isinstance(output, _TowerOutput) for output in outputs]
    finished = [_postprocess(session, outputs.popleft()) for _ in range(len(outputs))]

    # Store. The cache and the caller each get arrays of their own, so that neither can change the other's.
    admitted = cache.admitted((key, image) for key, image in zip(keys, finished, strict=True) if key is not None)
    to_store = {key: image.copied(partial(session.copy, on_device=True)) for key, image in admitted.items()}
    features = [
        image if new and on_device else image.copied(partial(session.copy, on_device=on_device))
        for image, new in zip(finished, is_new, strict=True)
    ]
    return Encoded(features, to_store)


def _planned(
    session: Session, images: Iterable[ImageRequest | ImageFeatures]
) -> Iterator[PlannedImage | ImageFeatures]:
    def plan(image: ImageRequest | ImageFeatures) -> PlannedImage | ImageFeatures:
        return _plan(session, image) if isinstance(image, ImageRequest) else image

    def memory(image: ImageRequest | ImageFeatures) -> int:
        return session.memory(image) if isinstance(image, ImageRequest) else 0

    return in_parallel(plan, images, session.threads, memory)


def _plan(session: Session, request: ImageRequest) -> PlannedImage:
    decoded = session.decode(request.source)
    plan = request.plan(*decoded.size)
    return PlannedImage(request, plan, session.preprocess(decoded, plan))


def _in_groups(
    session: Session, images: Iterable[PlannedImage | ImageFeatures]
) -> Iterator[list[PlannedImage | ImageFeatures]]:
    return windows(images, lambda image: session.share_of_group(image) if isinstance(image, PlannedImage) else 0, 1)


def tiles_made_by(session: Session, request: ImageRequest) -> np.ndarray:
    """One image's tiles as a session makes them, for comparing with another's."""
    (tiles,) = [session.copy(window.tiles) for window in session.make_tiles([_plan(session, request)])]
    return tiles


def _run_group(
    session: Session, group: Sequence[PlannedImage | ImageFeatures], with_keys: bool
) -> list[_TowerOutput | ImageFeatures]:
    started: deque[_TowerOutput] = deque()
    if new := [image for image in group if isinstance(image, PlannedImage)]:
        for window in session.make_tiles(new):
            for image, parts in zip(window.images, _run_window(session, window), strict=True):
                request = image.request
                key = request.key if with_keys else None
                started.append(_TowerOutput(key, request.manifest, request.options, image.plan, parts))
    return [started.popleft() if isinstance(image, PlannedImage) else image for image in group]


def _run_window(session: Session, window: Window) -> list[list[Array]]:
    """Each image's outputs. Only items with the same batch key share a batch, so none is padded or masked."""
    rule = geometry_of(window.images[0].request.manifest)
    own_tiles = _split(window.tiles, [image.plan.tiles for image in window.images])
    pieces = [
        split_items(image.plan, tiles, image.request.options.instruction)
        for image, tiles in zip(window.images, own_tiles, strict=True)
    ]
    by_key: dict[BatchKey, list[Array]] = defaultdict(list)
    for key, items in chain.from_iterable(pieces):
        by_key[key].append(items)

    outputs = {}
    for key, members in by_key.items():
        # With one key, the window's tiles already are the batch.
        items = window.tiles.reshape(-1, *members[0].shape[1:]) if len(by_key) == 1 else session.join(members)
        repeats = find_repeats(items) if window.may_repeat else None
        outputs[key] = iter(_split(session.run(key.batch(rule, items), repeats), map(len, members)))
    return [[next(outputs[key]) for key, _ in own] for own in pieces]


def _split(array: Array, lengths: Iterable[int]) -> list[Array]:
    return [array[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _postprocess(session: Session, output: _TowerOutput | ImageFeatures) -> ImageFeatures:
    if isinstance(output, ImageFeatures):
        return output
    features = postprocess(session, output.manifest, output.options, output.plan, output.parts)
    return replace(features, prompt=output.options.prompt, tower=tower_id(output.manifest))


def postprocess(
    session: Session, manifest: Manifest, options: Options, plan: PreprocessingPlan, parts: Sequence[Array]
) -> ImageFeatures:
    """From the tower's output for one image or frame, once the session has finished."""
    whole = joined_items(plan, parts)
    reduction = options.reduced(manifest, plan)
    features = reduce(manifest, plan, whole, reduction) if reduction else in_llm_order(manifest, plan, whole)
    if reduction or plan.unpadding or len(parts) > 1:
        # What was computed here is not in the memory that a GPU backend keeps for its callers.
        features = features.copied(partial(session.copy, on_device=True))
    return features
