"""What a native-resolution tower is told of a picture's grid, beside its cells."""

from functools import lru_cache

import numpy as np

from visionbridge.bundle.rules import Area, Geometry


@lru_cache(maxsize=64)
def grid_tables(geometry: Geometry, rows: int, columns: int) -> dict[str, np.ndarray]:
    """`cells`, `[tokens, 2]`, is each cell's row and column. With window attention, `members`, `[windows, size]`, is
    the cells of each window, or -1 beyond the picture's edge; and `slots`, `[tokens]`, is where each cell is in it."""
    row, column = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
    tables = {"cells": np.stack([row, column], axis=1)}
    if isinstance(geometry, Area) and (side := geometry.window):
        down, across = -(-rows // side), -(-columns // side)
        slots = (row // side * across + column // side) * side**2 + row % side * side + column % side
        members = np.full((down * across, side**2), -1, np.int32)
        members.flat[slots] = np.arange(rows * columns)
        tables |= {"members": members, "slots": slots}
    return tables
