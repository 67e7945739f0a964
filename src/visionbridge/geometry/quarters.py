"""The rule of Idefics2."""

from collections.abc import Iterator

from msgspec.structs import replace

from visionbridge.geometry.plans import Cut, PreprocessingPlan, Resize, Restart, Span, Step, with_longer_edge
from visionbridge.geometry.rule import NativeRule, Rule, too_thin
from visionbridge.records import Ceiling, Positive


class Quarters(NativeRule, frozen=True, tag="quarters"):
    """Bound both edges of the image, and with `split` of its four quarters before it. Partial patches are dropped."""

    shortest_edge: Positive
    longest_edge: Ceiling
    split: bool

    def check(self, embeddings_per_item: int | None) -> None:
        self._require_fixed_output(embeddings_per_item)
        if self.shortest_edge < max(self.tile):
            raise ValueError("geometry.shortest_edge must hold at least one patch")

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        boxes = [(0, 0, width, height)]
        if self.split:
            x, y = width // 2, height // 2
            if not (x and y):
                raise too_thin(width, height, "which cuts it into quarters")
            boxes[:0] = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
        steps: list[Step] = []
        for part in boxes:
            size = part[2] - part[0], part[3] - part[1]
            if max(size) > self.longest_edge:
                size = with_longer_edge(size, self.longest_edge)
            edges = (max(edge, self.shortest_edge) for edge in size)
            across, down = (Span(edge, 0, edge - edge % side) for edge, side in zip(edges, self.tile, strict=True))
            cut = Cut(down.kept // self.tile[1], across.kept // self.tile[0])
            steps += [Restart(None if part == boxes[-1] else part), Resize(across, down, self.filter), cut]
        return PreprocessingPlan(self.tile, tuple(steps), (2, 2) if self.split else (0, 0), native=True)

    @property
    def gives_one_item(self) -> bool:
        return not self.split

    def smaller(self, width: int, height: int, max_tokens: int) -> Iterator[Rule]:
        yield replace(self, split=False)

    def most_patches(self) -> int:
        edge = max(self.shortest_edge, self.longest_edge)
        return (edge // self.tile[0]) * (edge // self.tile[1])
