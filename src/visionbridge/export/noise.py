"""Some encoders amplify FP32's rounding on a few tokens, until PyTorch's own error is as large as the gate."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from visionbridge.bundle.gates import token_errors
from visionbridge.bundle.limits import LIMITS

REMEDY = "An earlier --feature-layer, or a projector with queries, may pass."
_BOUND = LIMITS["fp32 rows"][0].bound


def explain(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> str:
    """A cause for a failed FP32 gate, if its errors look like that rather than like a wrong graph."""
    if any(ours.shape != rows.shape for ours, rows in pairs):
        return ""
    errors = np.concatenate([token_errors(*pair)[1] for pair in pairs])
    if not (np.median(errors) < _BOUND / 10 and _BOUND < errors.max() < _BOUND * 10):
        return ""
    return (
        f"Only {(errors > _BOUND).mean():.1%} of tokens are over, and the median is {np.median(errors):.1g}: the "
        f"encoder seems to amplify FP32's own rounding on those. {REMEDY}"
    )


@torch.no_grad()
def is_noisy(tower: nn.Module, tiles: np.ndarray) -> bool:
    """Whether PyTorch's FP32, against its FP64, uses half of the gate's allowance on any token."""
    rows, exact = (module(torch.tensor(tiles)).numpy() for module in (tower, copy.deepcopy(tower).double()))
    return bool(token_errors(rows, exact)[1].max() > _BOUND / 2)
