"""What `scripts/gpu-check` measures on one tower."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from visionbridge.bench import peers
from visionbridge.bench.timing import Timing, drawn_jpegs, race
from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_pixels, compare_rows, token_errors
from visionbridge.bundle.manifest import GateResult
from visionbridge.export.items import tiles_of, together
from visionbridge.export.subject import ImageSubject
from visionbridge.runtime import Encoder, load_image
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.jobs import Job

SIZES = (640, 480), (4000, 3000)
COUNTS = 1, 32
TUNED, DOCUMENTED = "tuned PyTorch", "transformers"
_WARM_UP = 4  # enough for a shape to be captured in a graph, by us and by PyTorch


def matrix_rate() -> float:
    """FLOP a second of a large FP16 matrix product on random data, over half a second."""
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.float16)

    def multiply() -> None:
        for _ in range(10):
            left @ right
        torch.cuda.synchronize()

    multiply()
    return 10 * 2 * 8192**3 / race("a matrix product", {"": multiply}, 5, 0.5)[""].median


class TowerCheck:
    """Making one compiles and warms PyTorch's side. `add` does the same for one of our encoders."""

    def __init__(self, subject: ImageSubject) -> None:
        torch.backends.cudnn.allow_tf32 = False  # the reference is FP32
        self.subject = subject
        self.reference = replace(subject.reference, model=copy.deepcopy(subject.reference.model).cuda())
        self.files = {size: drawn_jpegs(*size, max(COUNTS)) for size in SIZES}
        self.encoders: dict[str, Encoder] = {}
        self.peers: dict[str, peers.Peer] = {DOCUMENTED: peers.documented(subject, "cuda", torch.float16)}
        # A picture's length and windows are data, which breaks the graphs that the tuned peer relies on.
        self.tuned = peers.Tuned(subject, "cuda") if len(subject.inputs) == 1 else None
        if self.tuned is not None:
            self.peers[TUNED] = self.tuned
            for files in self._cases().values():
                _warm(partial(self.tuned, files))
        for count in COUNTS:
            self.peers[DOCUMENTED](self.files[SIZES[0]][:count])
        # As many items as the usual image has, or as one full call has.
        batch = together([item for file in self.files[SIZES[0]] for item in self.reference.items(load_image(file))])
        self.tiles = Batch(cupy.asarray(batch.items), batch.tables)
        self.expected = self.reference.rows(batch[:64])
        self.usual = len(batch) // max(COUNTS)

    def add(self, name: str, encoder: Encoder) -> dict[str, GateResult]:
        """The encoder's gates. It is timed only if it passes them all."""
        largest = min(encoder.tower.max_batch(self.tiles.items.shape[1:]), len(self.expected))
        for files in self._cases().values():
            _warm(partial(encoder.encode, files, on_device=True))
        for batch in self._batches():
            _warm(partial(encoder.tower.run, self.tiles[:batch], on_device=True))
        gates = {}
        for batch in sorted({1, max(self.usual, 8), largest}):
            rows = encoder.tower.run(self.tiles[:batch])
            gates[f"{batch} items"] = compare_rows(zip(rows, self.expected, strict=False), encoder.precision)
        pixels = []
        for case, files in list(self._cases().items())[1::2]:
            image = load_image(files[-1])
            rows = encoder.encode(files)[-1].embeddings
            expected = self.reference.image_rows(image)[: len(rows)]
            gates[f"the last JPEG of {case}"] = compare_rows([(rows, expected)], encoder.precision)
            with encoder.tower.lane() as lane:
                (tiles,) = [tiles.get() for _, tiles in lane.tiles([Job(ImageSource.read(image), encoder.manifest)])]
            pixels.append((tiles, tiles_of(self.reference.items(image))))
        gates["resizing on the GPU"] = compare_pixels(pixels)
        if all(gate.passed for gate in gates.values()):
            self.encoders[name] = encoder
        return gates

    def bytes_to_rows(self) -> dict[str, Any]:
        results = {}
        for case, files in self._cases().items():
            ours = {name: partial(e.encode, files, on_device=True) for name, e in self.encoders.items()}
            theirs = {name: partial(peer, files) for name, peer in self.peers.items()}
            # Apart, since the GPU idles and slows down during the documented path's long work on the CPU.
            timings = race(case, ours | {name: run for name, run in theirs.items() if name != DOCUMENTED}, 5, 0.5)
            timings |= race(case, {DOCUMENTED: theirs[DOCUMENTED]}, 2, 1)
            results[case] = _with_ratios(timings, ours, theirs)
        return results

    def peer_accuracy(self) -> dict[str, float]:
        """Each peer's mean cosine to the FP32 reference, from the same JPEG."""
        files = self.files[SIZES[0]][:1]
        expected = self.expected[: self.usual].reshape(-1, self.expected.shape[-1])
        found = {name: run(files).cpu().numpy() for name, run in self.peers.items()}
        return {name: float(token_errors(rows, expected)[0].mean()) for name, rows in found.items()}

    def tower_alone(self) -> dict[str, Any]:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            tables = (torch.tensor(table, device="cuda") for table in self.tiles.tables.values())
            module = copy.deepcopy(self.subject.module).cuda().half().requires_grad_(False)
            module(torch.from_dlpack(self.tiles.items[:1]), *tables)
        flop, rate = counter.get_total_flops(), matrix_rate()
        results: dict[str, Any] = {"gflop_per_tile": flop / 1e9, "matrix_tflop_per_second": rate / 1e12}
        for batch in self._batches():
            ours = {name: partial(e.tower.run, self.tiles[:batch], on_device=True) for name, e in self.encoders.items()}
            theirs: dict[str, Callable[[], Any]] = {}
            if self.tuned is not None:
                values = self.tuned.pixel_values(self.files[SIZES[0]][: batch // self.usual])
                _warm(theirs.setdefault(TUNED, partial(self.tuned.tower, values)))
            timings = race(f"{batch} tiles", ours | theirs, 5, 0.5)
            results[f"{batch} tiles"] = entries = _with_ratios(timings, ours, theirs)
            for name, timing in timings.items():
                entries[name]["share_of_matrix_rate"] = round(flop * batch / timing.median / rate, 3)
        return results

    def overhead(self) -> dict[str, Any]:
        """Milliseconds that a call takes beyond the time that the GPU spends in the tower's graph."""
        results = {}
        for name, encoder in self.encoders.items():
            tiles, image = self.tiles[: self.usual], self.files[SIZES[0]][:1]
            with encoder.tower.lane() as lane:
                launch, wait = lane.runner.prepare(tiles.shapes).launch, lane.drain  # type: ignore[attr-defined]
            timings = race(
                "the overhead",
                {
                    "graph": partial(_then, launch, wait),
                    "tiles_to_rows": partial(encoder.tower.run, tiles, on_device=True),
                    "jpeg_to_rows": partial(encoder.encode, image, on_device=True),
                },
                100,
            )
            graph = timings.pop("graph").median
            results[name] = {"graph_ms": graph * 1e3} | {
                f"{k}_adds_ms": (t.median - graph) * 1e3 for k, t in timings.items()
            }
        return results

    def memory(self) -> dict[str, list[int]]:
        """MiB in use on the GPU, beyond the start, after each 50 of 200 image sizes, and after a second 200."""
        random = np.random.default_rng(0)
        pixels = np.asarray(scene(2400, 2400, 0))
        results = {}
        for name, encoder in self.encoders.items():
            start, growth = _used_bytes(), []
            for index, (height, width) in enumerate(random.integers(16, 2400, (400, 2)), 1):
                encoder.encode([pixels[:height, :width]], on_device=True)
                if index in (50, 100, 150, 200, 400):
                    growth.append((_used_bytes() - start) >> 20)
            results[name] = growth
        return results

    def _cases(self) -> dict[str, list[bytes]]:
        # A tower that keeps the resolution takes a second for one large photo.
        counts = {size: (1, 2) if self.tuned is None and size != SIZES[0] else COUNTS for size in SIZES}
        return {f"{n} x {w}x{h}": files[:n] for (w, h), files in self.files.items() for n in counts[w, h]}

    def _batches(self) -> list[int]:
        return [self.usual * count for count in COUNTS]


def _then(*steps: Callable[[], Any]) -> None:
    for step in steps:
        step()


def _warm(run: Callable[[], Any]) -> None:
    _then(*[run] * _WARM_UP)


def _used_bytes() -> int:
    free, total = cupy.cuda.runtime.memGetInfo()
    return int(total - free)


def _with_ratios(timings: dict[str, Timing], ours: Iterable[str], theirs: Iterable[str]) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {
        name: {
            "ms": round(timing.median * 1e3, 3),
            "range_ms": [round(timing.fastest * 1e3, 3), round(timing.slowest * 1e3, 3)],
            "rounds": timing.rounds,
        }
        for name, timing in timings.items()
    }
    for name in ours:
        entries[name]["speed_up"] = {peer: round(timings[peer].median / timings[name].median, 2) for peer in theirs}
    return entries
