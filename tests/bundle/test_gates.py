import numpy as np
import pytest

from visionbridge import GateError
from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings, compare_pixels
from visionbridge.bundle.limits import enforce, has_margin
from visionbridge.bundle.probes import Probe, check_probes

ROWS = np.random.default_rng(0).standard_normal((1000, 64)).astype(np.float32)


def turned(rows, cosine):
    """Rows of the same length, at this cosine to the given ones."""
    across = np.concatenate([-rows[..., 32:], rows[..., :32]], -1)
    return rows * cosine + across * np.sqrt(1 - cosine**2)


def failed(ours, precision):
    return [failure.split()[0] for failure in compare_embeddings([(ours, ROWS)], precision).failures]


@pytest.mark.parametrize(
    ("precision", "mean", "worst", "norm"),
    [
        ("fp16", 0.9995, 0.99, 0.01),
        ("bf16", 0.9995, 0.99, 0.01),
        ("int8", 0.999, 0.95, 0.03),
        ("fp8", 0.999, 0.95, 0.03),
    ],
)
def test_each_limit_is_where_the_design_puts_it(precision, mean, worst, norm):
    for sign, expected in (1, 0), (-1, 1):
        assert failed(turned(ROWS, mean + sign * 1e-5), precision) == ["mean_cosine"] * expected
        one = np.vstack([turned(ROWS[:1], worst + sign * 1e-4), ROWS[1:]])
        assert failed(one, precision) == ["worst_cosine"] * expected
        assert failed(ROWS * (1 - norm + sign * 1e-4), precision) == ["norm_error"] * expected


def test_a_margin_is_a_share_of_the_allowance():
    for ours in turned(ROWS, 0.9995), ROWS * 1.015:
        result = compare_embeddings([(ours, ROWS)], "int8")
        assert (has_margin(result, 0.51), has_margin(result, 0.49)) == (True, False)


def test_one_wrong_token_fails_fp32():
    for factor, expected in (1.0049, []), (1.0051, ["relative_error"]):
        assert failed(np.vstack([ROWS[:1] * factor, ROWS[1:]]), "fp32") == expected


def test_one_image_that_is_slightly_wrong_throughout_fails_fp32_among_sound_ones():
    for factor, passes in (1.00009, True), (1.00011, False):
        assert compare_embeddings([(ROWS, ROWS), (ROWS[:9] * factor, ROWS[:9]), (ROWS, ROWS)], "fp32").passed == passes


@pytest.mark.parametrize(
    "ours", [ROWS[1:], ROWS[None], np.where(ROWS > 4, np.nan, ROWS), np.where(ROWS > 4, np.inf, ROWS)]
)
def test_another_shape_or_a_value_that_is_not_finite_always_fails(ours):
    result = compare_embeddings([(ROWS, ROWS), (ours, ROWS), (ROWS, ROWS)], "int8")
    with pytest.raises(GateError, match=r"shape|NaN"):
        enforce([result], "It")


def test_comparing_nothing_fails():
    assert not compare_embeddings([], "fp32").passed


def test_pixels():
    tiles = np.full((2, 10, 10, 3), 100, np.uint8)
    spot = tiles.copy()
    for change, passes in (2, True), (3, False):
        spot[0, 0, 0] = 100 - change
        assert compare_pixels([(spot, tiles)]).passed == passes
    assert not compare_pixels([(tiles + 1, tiles)]).passed
    assert not compare_pixels([(tiles[:1], tiles)]).passed


@pytest.mark.parametrize(
    "run",
    [
        lambda batch: batch[::-1] if len(batch) == 2 else batch,
        lambda batch: batch * 0 if len(batch) == 1 else batch,
        lambda batch: batch[[0] * len(batch)] if len(batch) > 8 else batch,
        lambda batch: np.concatenate([batch, batch], 1),
    ],
)
def test_probes_catch_a_tower_that_is_wrong_at_some_batches(run):
    inputs = ROWS[:300].reshape(3, 100, 64)
    cases = [Probe.sample(Batch(inputs), inputs)]
    assert check_probes(cases, lambda batch: batch.items, "fp16", lambda item: 16).passed
    assert not check_probes(cases, lambda batch: run(batch.items), "fp16", lambda item: 16).passed
