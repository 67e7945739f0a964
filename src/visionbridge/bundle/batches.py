"""The inputs of one batch of a tower."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Shapes(NamedTuple):
    items: Shape
    tables: tuple[tuple[str, Shape], ...] = ()


@dataclass(frozen=True, eq=False)
class Batch:
    items: Any
    """The graph's first input, `[batch, ...]`: tiles, whole pictures as merged patches, or an encoder's features."""
    tables: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Its other inputs, which the items share: merged patches' positions, windows, an instruction's ids."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice | list[int]) -> "Batch":
        return Batch(self.items[part], self.tables)

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.items.shape, tuple((name, table.shape) for name, table in self.tables.items()))

    def singles(self) -> list["Batch"]:
        return [self[index : index + 1] for index in range(len(self))]

    def feed(self, session: Any) -> dict[str, np.ndarray]:
        """The inputs by name, as an ONNX Runtime session takes them."""
        return {session.get_inputs()[0].name: self.items, **self.tables}
