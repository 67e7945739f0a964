"""Rounds weights so that each one's error is taken up by those not yet rounded (GPTQ; Frantar et al., 2022)."""

import numpy as np
import torch

from visionbridge.export.precision.recipes import Format

_DAMPING = 0.03
_BLOCK = 128


def round_weights(weight: np.ndarray, moments: np.ndarray | None, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """The 8-bit levels of `weight`, `[inputs, outputs]`, and each output's step.

    `moments`, `[inputs, inputs]`, is the mean outer product of the layer's inputs. Without it, each rounds alone.
    """
    steps = format.steps(np.abs(weight).max(0))
    if moments is None or not moments.any():
        return format.round(weight / steps), steps
    order = np.argsort(-moments.diagonal())  # the largest inputs first, while there are most others to make up for them
    hessian = torch.from_numpy(moments[np.ix_(order, order)]).double()
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean())
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    spread = (factor / factor.diagonal()[:, None]).float().contiguous().numpy()

    rest = np.ascontiguousarray((weight / steps)[order])
    levels = np.empty(rest.shape, format.dtype.numpy())
    for start in range(0, len(rest), _BLOCK):
        stop = min(start + _BLOCK, len(rest))
        errors = np.empty_like(rest[start:stop])
        for row in range(start, stop):
            wanted = rest[row] - spread[start:row, row] @ errors[: row - start]
            levels[order[row]] = rounded = format.round(wanted)
            errors[row - start] = wanted - rounded.astype(np.float32)
        rest[stop:] -= spread[start:stop, stop:].T @ errors
    return levels, steps
