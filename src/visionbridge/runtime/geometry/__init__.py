"""Geometry rules: from an image's size alone, the plan that makes its tiles."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from visionbridge.bundle import rules
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.geometry import native, tiled
from visionbridge.runtime.geometry.bounds import check_plan
from visionbridge.runtime.geometry.plans import Plan

_RULES: dict[type, Callable[[Any, int, int], Plan]] = {
    rules.FixedSize: tiled.fixed_size,
    rules.Tiles: tiled.tiles,
    rules.ClosestRatio: tiled.closest_ratio,
    rules.BestFit: tiled.best_fit,
    rules.Area: native.area,
    rules.Box: native.box,
    rules.Filled: native.filled,
    rules.Quarters: native.quarters,
}


@lru_cache(maxsize=1024)
def plan_image(geometry: rules.Geometry, width: int, height: int) -> Plan:
    if width < 1 or height < 1:
        raise VisionBridgeError(f"An image must be at least 1 x 1 pixels, and this is {width} x {height}.")
    return check_plan(_RULES[type(geometry)](geometry, width, height), width, height)
