import numpy as np
import torch
from torch import nn

from visionbridge.export import noise

ROWS = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)


def test_rounding_is_blamed_only_for_a_few_tokens_that_are_just_over():
    def explained(factor, count):
        return noise.explain([(np.vstack([ROWS[:count] * factor, ROWS[count:]]), ROWS)])

    assert "Only 1.0% of tokens" in explained(1.0002, 2)
    assert explained(1.0002, 200) == explained(1.1, 2) == explained(np.nan, 2) == explained(1, 0) == ""


class Cancelling(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("offset", torch.tensor([offset]))

    def forward(self, values):
        return values + self.offset - self.offset


def test_a_tower_that_loses_digits_is_noisy():
    assert [noise.is_noisy(Cancelling(offset), ROWS) for offset in (1.0, 1e4)] == [False, True]
