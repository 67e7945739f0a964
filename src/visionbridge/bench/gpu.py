"""What `scripts/gpu-check` measures on one tower."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from visionbridge.bench import peers
from visionbridge.bench.timing import Timing, synthetic_jpegs, time_in_turns
from visionbridge.bench.workloads import Workload
from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings, compare_pixels, token_errors
from visionbridge.bundle.manifest import GateResult
from visionbridge.export.checks.items import grid_of, our_items, tiles_of, together
from visionbridge.export.sources.base import TowerSource
from visionbridge.integrations.pytorch import in_half_precision, torch_device
from visionbridge.runtime import Encoder, load_image
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.backends.gpu.backend import GpuBackend
from visionbridge.runtime.backends.gpu.graphs import RecurringShapes
from visionbridge.runtime.batching import even_slices
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.synthetic import USUAL_QUESTION, scene
from visionbridge.runtime.pipeline import tiles_made_by
from visionbridge.runtime.requests import ImageRequest

TUNED, DOCUMENTED = "tuned PyTorch", "transformers"
_WARM_UP = 4  # enough for a shape to be captured in a graph, by us and by PyTorch


class TowerCheck:
    """Gates encoders against PyTorch's FP32, and times those in `encoders` against the peers."""

    def __init__(self, source: TowerSource, workload: Workload) -> None:
        torch.backends.cudnn.allow_tf32 = False  # the reference is FP32
        self.source, self._load, self._device = source, workload, str(torch_device())
        self._reference = replace(source.reference, model=copy.deepcopy(source.reference.model).to(self._device))
        self._files = {size: synthetic_jpegs(*size, max(workload.counts)) for size in workload.sizes}
        self._usual_files = self._files[workload.sizes[0]]
        self._is_native = source.geometry.is_native
        self.encoders: dict[str, Encoder] = {}
        self._peers: dict[str, peers.Peer] = {DOCUMENTED: peers.documented(source, self._device, torch.float16)}
        self._tuned: peers.Tuned | None = None
        # As many items as the usual image has, or as one full call has.
        images = map(load_image, self._usual_files)
        self._host_items = together(
            [item for one in images for item in self._reference.items(one, source.instruction())]
        )
        (self._items,) = _uploaded([self._host_items])
        self._expected = self._reference.embeddings(self._host_items[:64])
        self._usual = len(self._items) // len(self._usual_files)

    def gates(self, encoder: Encoder) -> dict[str, GateResult]:
        """Run the gates after each shape has had its CUDA graph made, since that is what will be timed."""
        items = self._items_for(encoder)
        largest = min(encoder.tower.max_batch(items.items.shape[1:]), len(self._expected))
        for files in self._cases().values():
            _warm(partial(_encode, encoder, files))
        for batch in self._batches():
            _warm(partial(encoder.tower.run, items[:batch], on_device=True))
        gates = {}
        for batch in sorted({1, max(self._usual, 8), largest}):
            embeddings = encoder.tower.run(items[:batch])
            gates[f"{batch} items"] = compare_embeddings(
                zip(embeddings, self._expected, strict=False), encoder.precision
            )
        pixels = []
        for case, files in list(self._cases().items())[1::2]:
            image = load_image(files[-1])
            embeddings = to_numpy(_encode(encoder, files)[-1].embeddings)
            if self.source.reader is None:  # the model's own call would need the question too
                expected = self._reference.image_embeddings(image)[: len(embeddings)]
                gates[f"the last JPEG of {case}"] = compare_embeddings([(embeddings, expected)], encoder.precision)
            with encoder.tower.session() as session:
                tiles = tiles_made_by(session, ImageRequest(ImageSource.read(image), encoder.manifest))
            pixels.append((tiles, tiles_of(self._reference.items(image))))
        gates["resizing"] = compare_pixels(pixels)
        return gates

    def add_tuned_peer(self) -> None:
        """Only for plain tiles: a picture's length and windows are data, which breaks the graphs that it relies on."""
        if len(self.source.inputs) == 1 and self.source.reference.calls.tile_features is None:
            tuned = peers.Tuned(self.source, self._device)
            for files in self._cases().values():
                _warm(partial(tuned, files))
            self._peers[TUNED] = self._tuned = tuned

    def bytes_to_embeddings(self) -> dict[str, Any]:
        results = {}
        for case, files in self._cases().items():
            ours = {name: partial(_encode, encoder, files) for name, encoder in self.encoders.items()}
            theirs = {name: partial(peer, files) for name, peer in self._peers.items()}
            theirs[DOCUMENTED]()
            # It is timed separately, since the GPU idles and slows down during the documented path's long work on the
            # CPU.
            timings = self._time_in_turns(
                case, ours | {name: run for name, run in theirs.items() if name != DOCUMENTED}
            )
            timings |= time_in_turns(
                case, {DOCUMENTED: theirs[DOCUMENTED]}, min(self._load.rounds, 2), 2 * self._load.seconds
            )
            results[case] = _with_ratios(timings, ours, theirs)
        return results

    def peer_accuracy(self) -> dict[str, float]:
        """Each peer's mean cosine to the FP32 reference, from the same JPEG."""
        files = self._usual_files[:1]
        if self.source.reader is None:
            expected = self._reference.image_embeddings(load_image(files[0]))
        else:
            expected = self._expected[0]
        found = {name: run(files).cpu().numpy() for name, run in self._peers.items()}
        return {name: float(token_errors(embeddings, expected)[0].mean()) for name, embeddings in found.items()}

    def tower_alone(self) -> dict[str, Any]:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            arrays = {self.source.inputs[0].name: self._host_items.items[:1], **self._host_items.tables}
            module = in_half_precision(self.source.module, torch.float16).to(self._device)
            module(*(torch.tensor(arrays[spec.name], device=self._device) for spec in self.source.inputs))
        flop, rate = counter.get_total_flops(), self._matrix_rate()
        results: dict[str, Any] = {"gflop_per_tile": flop / 1e9, "matrix_tflop_per_second": rate / 1e12}
        for batch in self._batches():
            ours = {
                name: partial(encoder.tower.run, self._items_for(encoder)[:batch], on_device=True)
                for name, encoder in self.encoders.items()
            }
            theirs: dict[str, Callable[[], object]] = {}
            if self._tuned is not None:
                values = self._tuned.pixel_values(self._usual_files[: batch // self._usual])
                _warm(theirs.setdefault(TUNED, partial(self._tuned.tower, values)))
            timings = self._time_in_turns(f"{batch} tiles", ours | theirs)
            results[f"{batch} tiles"] = entries = _with_ratios(timings, ours, theirs)
            for name, timing in timings.items():
                entries[name]["share_of_matrix_rate"] = round(flop * batch / timing.median / rate, 3)
        return results

    def mixed_sizes(self) -> dict[str, Any] | None:
        """The tower alone on images of different sizes: ours runs each size apart, and transformers packs them all.

        None for a tower that takes tiles, which all have one size.
        """
        if not self._is_native:
            return None
        model, results = in_half_precision(self.source.reference.model, torch.float16).to(self._device), {}
        processor, random = peers.default_processor(self.source), np.random.default_rng(0)
        for edge in self._load.mixed_edges:
            sizes = random.integers(edge * 3 // 4, edge * 5 // 4, (max(self._load.counts), 2)).tolist()
            images = [scene(width, height, seed) for seed, (width, height) in enumerate(sizes)]
            by_grid: dict[tuple[int, int] | None, list[Batch]] = {}
            for item in (item for image in images for item in our_items(self.source.geometry, image)):
                by_grid.setdefault(grid_of(item), []).append(item)
            batches = list(map(together, by_grid.values()))
            ours: dict[str, Callable[[], object]] = {
                name: partial(_run_all, e, batches if _is_on_host(e) else _uploaded(batches))
                for name, e in self.encoders.items()
            }
            inputs = transformers.BatchFeature(processor(images)).to(self._device, torch.float16)
            theirs: dict[str, Callable[[], object]] = {
                "packed PyTorch": partial(peers.finished_features, self.source, model, inputs)
            }
            for run in (candidates := ours | theirs).values():
                _warm(run)
            case = f"{len(images)} images of about {edge}x{edge}, in {len(batches)} sizes"
            results[case] = _with_ratios(self._time_in_turns(case, candidates), ours, theirs)
        return results

    def overhead(self) -> dict[str, Any]:
        """Milliseconds that a call takes beyond the time that the GPU spends in the tower's graph."""
        results, items = {}, self._items[: self._usual]
        for name, encoder in self.encoders.items():
            if not isinstance(encoder.tower, GpuBackend):
                continue
            with encoder.tower.session() as session:
                batch = items[even_slices(len(items), encoder.tower.max_batch(items.items.shape[1:]))[0]]
                graphs, session.graphs = session.graphs, RecurringShapes(session.runner, sightings=1)
                session.run(batch)
                (tower,), session.graphs = session.graphs.captured.values(), graphs
            candidates: dict[str, Callable[[], object]] = {
                "graph": partial(_then, tower.launch, session.drain),
                "tiles_to_embeddings": partial(encoder.tower.run, batch, on_device=True),
            }
            if len(batch) == len(items):
                candidates["jpeg_to_embeddings"] = partial(_encode, encoder, self._usual_files[:1])
            timings = time_in_turns("the overhead", candidates, 4 * self._load.rounds, self._load.seconds)
            graph = timings.pop("graph").median
            added = {f"{way}_adds_ms": (timing.median - graph) * 1e3 for way, timing in timings.items()}
            results[name] = {"graph_ms": graph * 1e3, **added}
        return results

    def memory(self) -> dict[str, list[int]]:
        """MiB in use on the GPU, beyond the start, after each eighth of many image sizes."""
        count, longest, results = self._load.odd_sizes, self._load.longest_odd_edge, {}
        pixels = np.asarray(scene(longest, longest, 0))
        for name, encoder in self.encoders.items():
            start, growth = _used_bytes(), []
            for sizes in np.array_split(np.random.default_rng(0).integers(16, longest, (count, 2)), 8):
                for height, width in sizes:
                    _encode(encoder, [pixels[:height, :width]])
                growth.append((_used_bytes() - start) >> 20)
            results[name] = growth
        return results

    def _matrix_rate(self) -> float:
        """FLOP a second of a large FP16 matrix product on random data."""
        edge = self._load.matrix
        left, right = torch.randn(2, edge, edge, device=self._device, dtype=torch.float16)
        multiply = partial(_then, *[partial(torch.mm, left, right)] * 10, cupy.cuda.runtime.deviceSynchronize)
        multiply()
        return 10 * 2 * edge**3 / self._time_in_turns("a matrix product", {"": multiply})[""].median

    def _time_in_turns(self, title: str, candidates: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
        return time_in_turns(title, candidates, self._load.rounds, self._load.seconds)

    def _items_for(self, encoder: Encoder) -> Batch:
        return self._host_items if _is_on_host(encoder) else self._items

    def _cases(self) -> dict[str, list[bytes]]:
        # A tower that keeps the resolution takes a second for one large photo.
        return {
            f"{count} x {width}x{height}": files[:count]
            for (width, height), files in self._files.items()
            for count in ((1, 2) if self._is_native and files is not self._usual_files else self._load.counts)
        }

    def _batches(self) -> list[int]:
        return [self._usual * count for count in self._load.counts]


def _encode(encoder: Encoder, images: Sequence[bytes | np.ndarray]) -> list[ImageFeatures]:
    return encoder.encode(images, on_device=True, prompt=USUAL_QUESTION)


def _is_on_host(encoder: Encoder) -> bool:
    return not isinstance(encoder.tower, GpuBackend)


def _uploaded(batches: Iterable[Batch]) -> list[Batch]:
    uploaded = [Batch(cupy.asarray(batch.items), batch.tables) for batch in batches]
    cupy.cuda.runtime.deviceSynchronize()  # the sessions' streams do not wait for this one
    return uploaded


def _run_all(encoder: Encoder, batches: Iterable[Batch]) -> None:
    with encoder.tower.session() as session:
        for batch in batches:
            session.run(batch)
        session.finish()


def _then(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


def _warm(run: Callable[[], object]) -> None:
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
        others = [*theirs, *(other for other in ours if other != name)]
        entries[name]["speed_up"] = {other: round(timings[other].median / timings[name].median, 2) for other in others}
    return entries
