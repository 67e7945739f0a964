"""Takes jobs through a lane. Items of one shape share a pass, so none is padded and attention needs no mask."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Manifest
from visionbridge.bundle.rules import Geometry
from visionbridge.runtime.arranging import arrange
from visionbridge.runtime.backends.base import Lane
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.geometry.plans import Plan
from visionbridge.runtime.geometry.tables import grid_tables
from visionbridge.runtime.jobs import Job, Options, geometry_of
from visionbridge.runtime.reducing import reduce


class Kind(NamedTuple):
    """What the items of one pass have in common."""

    grid: tuple[int, int] | None = None
    instruction: tuple[int, ...] | None = None

    def batch(self, geometry: Geometry, items: Array) -> Batch:
        tables = dict(grid_tables(geometry, *self.grid)) if self.grid else {}
        if self.instruction is not None:
            tables["instruction"] = np.array(self.instruction, np.int32)
        return Batch(items, tables)


def split_items(plan: Plan, tiles: Array, instruction: tuple[int, ...] | None) -> Iterator[tuple[Kind, Array]]:
    """One image's tiles, as batches of the tower's input."""
    if not plan.native:
        yield Kind(None, instruction), tiles
        return
    start = 0
    for cut in plan.cuts:
        yield Kind((cut.rows, cut.columns), instruction), tiles[None, start : start + cut.rows * cut.columns]
        start += cut.rows * cut.columns


def run_jobs(lane: Lane, jobs: Iterable[Job]) -> list[ImageFeatures]:
    """Finished rows, where the lane made them. Those of several images may be views of one array."""
    # Not the jobs, whose images would be held until the last had been encoded.
    images: list[tuple[Manifest, Options, Plan, list[Array]]] = []
    for planned, tiles in lane.tiles(jobs):
        groups: dict[Kind, list[tuple[Array, list[Array], int]]] = {}
        start = 0
        for job, plan in planned:
            parts: list[Array] = []
            for kind, items in split_items(plan, tiles[start : start + plan.tiles], job.options.instruction):
                groups.setdefault(kind, []).append((items, parts, len(parts)))
                parts.append(None)
            images.append((job.manifest, job.options, plan, parts))
            start += plan.tiles
        for kind, group in groups.items():
            items = [member[0] for member in group]
            joined = tiles.reshape(-1, *items[0].shape[1:]) if len(groups) == 1 else lane.join(items)
            rows, start = lane.run(kind.batch(geometry_of(job.manifest), joined), merge_equal=True), 0
            for own, parts, index in group:
                parts[index] = rows[start : start + len(own)]
                start += len(own)
    lane.finish()
    images.reverse()  # so that each image's raw rows can be dropped once it is arranged
    return [_finished(lane, *images.pop()) for _ in range(len(images))]


def _finished(lane: Lane, manifest: Manifest, options: Options, plan: Plan, parts: list[Array]) -> ImageFeatures:
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    reduction = options.reduced(manifest, plan)
    features = reduce(manifest, plan, rows, reduction) if reduction else arrange(manifest, plan, rows)
    if reduction or plan.unpadding or len(parts) > 1:
        # What was computed here is not in the memory that a backend keeps for its callers.
        features = features.copied(lambda rows: lane.copy(rows, True))
    return replace(features, prompt=options.prompt, tower=tower_id(manifest))
