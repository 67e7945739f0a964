"""Probes: a few inputs with a sample of PyTorch's embeddings, so that a tower can be checked where PyTorch is not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import Limits
from visionbridge.bundle.manifest import GateResult, Precision

_KEPT_TOKENS = 64


@dataclass(frozen=True)
class Probe:
    batch: Batch
    """Different items of one shape."""
    tokens: np.ndarray
    """`[kept]`: which output tokens were kept. The last token always is."""
    rows: np.ndarray
    """PyTorch's embeddings of those tokens, `[items, kept, hidden]`, under the name that they have in the file."""

    @classmethod
    def sample(cls, batch: Batch, embeddings: np.ndarray) -> "Probe":
        """Keep an even spread of the tokens of `embeddings`, `[items, tokens, hidden]`."""
        count = embeddings.shape[1]
        tokens = np.linspace(count - 1, 0, min(count, _KEPT_TOKENS)).round().astype(np.int64)[::-1]
        return cls(batch, tokens, embeddings[:, tokens])


@dataclass(frozen=True)
class EmbeddingSample:
    """A few rows of the LLM's embedding table, which tell it from another LLM of the same width."""

    ids: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class Probes:
    cases: Sequence[Probe]
    embedding: EmbeddingSample | None = None

    def save(self, path: Path) -> None:
        parts = {
            str(index): {"inputs": case.batch.items, "tokens": case.tokens, "rows": case.rows, **case.batch.tables}
            for index, case in enumerate(self.cases)
        }
        if self.embedding is not None:
            parts["embedding"] = vars(self.embedding)
        tensors = {
            f"{prefix}.{name}": np.ascontiguousarray(tensor)
            for prefix, part in parts.items()
            for name, tensor in part.items()
        }
        path.write_bytes(save(tensors))

    @classmethod
    def load(cls, file: Path | bytes) -> "Probes":
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in load(file if isinstance(file, bytes) else file.read_bytes()).items():
            prefix, name = key.split(".")
            parts.setdefault(prefix, {})[name] = tensor
        embedding = EmbeddingSample(**parts.pop("embedding")) if "embedding" in parts else None
        cases = []
        for prefix in sorted(parts, key=int):
            items, tokens, embeddings = (parts[prefix].pop(name) for name in ("inputs", "tokens", "rows"))
            cases.append(Probe(Batch(items, parts[prefix]), tokens, embeddings))
        return cls(cases, embedding)


def check_probes(
    cases: Sequence[Probe],
    run: Callable[[Batch], np.ndarray],
    precision: Precision,
    max_batch: Callable[[tuple[int, ...]], int] | None = None,
    simulated: bool = False,
    limits: Limits = (),
) -> GateResult:
    """Run each probe whole, and with `max_batch` also as [A], [A, A], [A, B], [B, A] and as a full batch."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for case in cases:
            count = len(case.batch)
            orders = [list(range(count))]
            if max_batch is not None:
                full = [index % count for index in range(max_batch(case.batch.items.shape[1:]))]
                orders += [[0], [0, 0], [0, 1], [1, 0], full]
            for order in orders:
                embeddings = run(case.batch[order])
                if embeddings.shape[:2] != (len(order), case.tokens[-1] + 1):
                    yield embeddings, np.empty((len(order), case.tokens[-1] + 1, case.rows.shape[-1]))
                    return
                yield from zip(embeddings[:, case.tokens], case.rows[order], strict=True)

    return compare_embeddings(pairs(), precision, simulated, limits)
