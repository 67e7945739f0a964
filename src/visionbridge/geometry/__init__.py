"""Geometry rules: how an image of any size becomes the tower's input.

A manifest names one rule, with its settings. Each rule is one file here, and answers every question that the rest of
the package has about it. To add one, subclass `TiledRule` or `NativeRule`, and add it to `Geometry`.
"""

from functools import lru_cache

from visionbridge.errors import VisionBridgeError
from visionbridge.geometry.adaptive import Adaptive
from visionbridge.geometry.area import Area
from visionbridge.geometry.best_fit import BestFit
from visionbridge.geometry.bounds import check_plan
from visionbridge.geometry.box import Box
from visionbridge.geometry.closest_ratio import ClosestRatio
from visionbridge.geometry.closest_scale import ClosestScale
from visionbridge.geometry.filled import Filled
from visionbridge.geometry.fixed_size import FixedSize
from visionbridge.geometry.padded import Padded
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.geometry.quarters import Quarters
from visionbridge.geometry.rule import Rule
from visionbridge.geometry.slices import Slices
from visionbridge.geometry.tiles import Tiles
from visionbridge.geometry.two_squares import TwoSquares

Geometry = (
    FixedSize
    | Tiles
    | ClosestRatio
    | ClosestScale
    | BestFit
    | Area
    | Box
    | Padded
    | Filled
    | Quarters
    | Adaptive
    | Slices
    | TwoSquares
)
"""Every rule that a manifest may name."""


@lru_cache(maxsize=1024)
def plan_image(rule: Rule, width: int, height: int) -> PreprocessingPlan:
    """The rule's plan for an upright image of this size. Raises if following it would take too much memory."""
    if width < 1 or height < 1:
        raise VisionBridgeError(f"An image must be at least 1 x 1 pixels, and this is {width} x {height}.")
    return check_plan(rule.plan(width, height), width, height)
