"""The rule of Pixtral and Mistral 3."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import (
    PreprocessingPlan,
)
from visionbridge.geometry.rule import NativeRule, Rule, too_thin
from visionbridge.records import Ceiling


class Box(NativeRule, frozen=True, tag="box"):
    """Shrink to fit a box, and round each edge up to whole merged patches."""

    box: tuple[Ceiling, Ceiling]
    """Width, height."""

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        excess = max(width / self.box[0], height / self.box[1], 1)
        size = math.floor(width / excess), math.floor(height / excess)
        if not all(size):
            raise too_thin(width, height, "which would shrink its short edge to nothing")
        return self.stretched_to(-(-size[0] // self.tile[0]), -(-size[1] // self.tile[1]))

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        side = self.tile[0]
        for patches in range(min(max_tokens, max(self.box) // side), 0, -1):
            yield replace(self, box=(min(self.box[0], patches * side), min(self.box[1], patches * side)))

    def most_patches(self) -> int:
        return -(-self.box[0] // self.tile[0]) * -(-self.box[1] // self.tile[1])
