"""`max_tokens`, for every family."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own import QUESTION, reference_rows
from support import pictures, relative_error

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export.processors.settings import with_overrides
from visionbridge.integrations import transformers as integration
from visionbridge.runtime.postprocess.reduction import _most_different

(PHOTO,) = pictures((200, 150))
UNORDERED = {"blip-2", "instructblip", "idefics2", "idefics", "deepseek_ocr2"}


@cache
def encoder_of(bundle):
    return Encoder.load(bundle, "cpu")


@pytest.mark.needs("generation")
@pytest.mark.parametrize("reduction", ["average", "max", "select"])
def test_a_reduction_gives_a_prompt_that_the_llm_reads_or_is_refused(family, reduction):
    encoder = encoder_of(family.bundle)
    name, lines = encoder.manifest.source.family, encoder.text.layout.line_break
    budget = encoder.count_tokens(*PHOTO.size) * 2 // 3
    if name in UNORDERED or (
        reduction == "select" and (lines or name in ("llava_next", "llava_onevision", "hunyuan_vl"))
    ):
        with pytest.raises(VisionBridgeError, match="cannot be reduced"):
            encoder.encode([PHOTO], max_tokens=budget, reduction=reduction, prompt=QUESTION)
        return
    features = encoder.encode([PHOTO], max_tokens=budget, reduction=reduction)
    assert budget // 4 <= len(features[0].embeddings) == encoder.count_tokens(*PHOTO.size, budget, reduction) <= budget
    prompt = integration.chat_prompt(encoder, QUESTION, features)
    assert (
        integration.generate(family.model, encoder, prompt, features, max_new_tokens=1).shape[1]
        == prompt.input_ids.shape[1] + 1
    )
    (whole,) = encoder.encode([PHOTO], max_tokens=10**6, reduction=reduction)
    np.testing.assert_array_equal(whole.embeddings, encoder.encode([PHOTO])[0].embeddings)


@given(st.integers(8, 900), st.integers(8, 900), st.integers(1, 300))
def test_resizing_never_exceeds_the_budget_and_keeps_what_fits(family, width, height, budget):
    encoder = encoder_of(family.bundle)
    try:
        whole = encoder.count_tokens(width, height)
        count = encoder.count_tokens(width, height, budget)
    except VisionBridgeError as error:
        assert "At its smallest" in str(error) or "too thin" in str(error)
        return
    assert count <= budget and (count == whole or whole > budget)


@pytest.mark.parametrize(
    ("name", "budget", "setting"),
    [
        ("idefics3", 39, {"size.longest_edge": 64}),
        ("idefics3", 19, {"size.longest_edge": 32}),
        ("qwen3-vl", 50, {"max_pixels": 50 * 64}),
        ("mistral3", 50, {"size.longest_edge": 64}),
        ("internvl", 20, {"max_patches": 4}),
        ("gemma4", 100, {"max_soft_tokens": 70}),
        ("idefics2", 24, {"do_image_splitting": False}),
    ],
)
def test_resizing_gives_what_the_processor_gives_at_a_lower_setting(exported, name, budget, setting):
    family = exported(name)
    (features,) = encoder_of(family.bundle).encode([PHOTO], max_tokens=budget)
    expected = reference_rows(family.model, with_overrides(family.processor, setting), PHOTO)
    assert relative_error(features.embeddings, expected[: len(features.embeddings)]) < 1e-4
    assert len(expected) == len(features.embeddings) * (1 + encoder_of(family.bundle).manifest.deepstack)


@pytest.mark.parametrize(("reduction", "pool"), [("average", "adaptive_avg_pool2d"), ("max", "adaptive_max_pool2d")])
def test_pooling_is_pytorchs_and_its_positions_are_the_models(exported, reduction, pool):
    family = exported("qwen3-vl")
    encoder = encoder_of(family.bundle)
    (whole,), (small,) = encoder.encode([PHOTO]), encoder.encode([PHOTO], max_tokens=35, reduction=reduction)
    assert small.grid == (5, 7)
    for ours, rows in zip([small.embeddings, *small.deepstack], [whole.embeddings, *whole.deepstack], strict=True):
        expected = getattr(torch.nn.functional, pool)(torch.from_numpy(rows.T.reshape(-1, *whole.grid)), small.grid)
        np.testing.assert_allclose(ours, expected.flatten(1).T, atol=1e-5)
    prompt = integration.chat_prompt(encoder, QUESTION, [small])
    ids = torch.from_numpy(prompt.input_ids)
    positions, _ = family.model.model.get_rope_index(
        ids, (ids == encoder.text.placeholder_id).int(), torch.tensor([[1, 10, 14]])
    )
    np.testing.assert_array_equal(prompt.position_ids, positions)


def test_selected_rows_keep_their_positions_and_their_deepstack_rows(exported):
    encoder = encoder_of(exported("qwen3-vl").bundle)
    (whole,), (few,) = encoder.encode([PHOTO]), encoder.encode([PHOTO], max_tokens=9, reduction="select")
    np.testing.assert_array_equal(few.embeddings, whole.embeddings[few.kept])
    np.testing.assert_array_equal(few.deepstack, whole.deepstack[:, few.kept])
    full, short = (integration.chat_prompt(encoder, QUESTION, [image]) for image in (whole, few))
    dropped = np.delete(np.flatnonzero(full.input_ids[0] == encoder.text.placeholder_id), few.kept)
    np.testing.assert_array_equal(short.position_ids, np.delete(full.position_ids, dropped, axis=2))


def test_selection_drops_repeats_first():
    rows = np.random.default_rng(0).standard_normal((4, 16)).astype(np.float32)[[0, 0, 0, 1, 0, 0, 2, 0, 3, 0]]
    assert {3, 6, 8} < set(_most_different(rows, 4).tolist())


def test_a_budget_that_cannot_be_met_says_what_can(exported):
    encoder = encoder_of(exported("llava-clip").bundle)
    for options, message in [
        ({"max_tokens": 9}, "16 tokens.*average, max, select"),
        ({"max_tokens": 0}, "at least 1"),
        ({"max_tokens": 2.5}, "whole number"),
        ({"reduction": "max"}, "needs max_tokens"),
        ({"max_tokens": 4, "reduction": "drop"}, "Unknown reduction"),
    ]:
        with pytest.raises(VisionBridgeError, match=message):
            encoder.encode([PHOTO], **options)


def test_a_prompt_beyond_the_context_gives_the_budget_that_fits(exported):
    encoder = encoder_of(exported("qwen2-vl").bundle)
    llm, images = integration.load_llm(encoder), [PHOTO, *pictures((16, 16))]
    llm.config.text_config.max_position_embeddings = 100
    with pytest.raises(VisionBridgeError, match=r"context is 100.*max_tokens=63 ") as refusal:
        integration.chat(llm, encoder, QUESTION, encoder.encode(images))
    assert str(refusal.value).startswith("The prompt has 176 tokens")
    exact = encoder.encode(images, max_tokens=63, reduction="select")
    assert integration.chat_prompt(encoder, QUESTION, exact).input_ids.shape[1] == 99
    with pytest.raises(VisionBridgeError, match="Shorten the text"):
        integration.chat(llm, encoder, QUESTION * 9, encoder.encode(images))
