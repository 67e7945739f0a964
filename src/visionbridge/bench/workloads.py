"""How much work `scripts/gpu-check` gives the GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    sizes: tuple[tuple[int, int], ...] = (640, 480), (4000, 3000)
    """Of the JPEGs. The first is the usual one."""
    counts: tuple[int, ...] = 1, 32
    """Images in a call."""
    mixed_edges: tuple[int, ...] = 224, 560
    """A batch of mixed sizes has edges within a quarter of one of these."""
    rounds: int = 5
    seconds: float = 0.5
    """Each candidate runs `rounds` times, and then until it has had this long."""
    odd_sizes: int = 400
    longest_odd_edge: int = 2400
    """Memory is watched over this many images, with edges up to this."""
    matrix: int = 8192
    """The edge of the product that the card's rate is measured on."""
