"""Rounds weights so that each one's error is taken up by those not yet rounded (GPTQ; Frantar et al., 2022)."""

import numpy as np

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
    hessian = moments[np.ix_(order[::-1], order[::-1])].astype(np.float64)
    hessian[np.diag_indices_from(hessian)] += _DAMPING * hessian.diagonal().mean()
    # In reverse order one factorization gives the share of each error that each later weight takes, with no inverse.
    factor = np.linalg.cholesky(hessian)
    shares = np.ascontiguousarray((factor / factor.diagonal())[::-1, ::-1].T, np.float32)

    errors = np.ascontiguousarray((weight / steps)[order])  # each row is its weights until it has been rounded
    levels = np.empty(errors.shape, format.dtype.numpy())
    for start in range(0, len(errors), _BLOCK):
        stop = min(start + _BLOCK, len(errors))
        wanted = errors[start:stop] + shares[start:stop, :start] @ errors[:start]
        for row in range(start, stop):
            levels[order[row]] = rounded = format.round(
                wanted[row - start] + shares[row, start:row] @ errors[start:row]
            )
            errors[row] -= rounded.astype(np.float32)
    return levels, steps
