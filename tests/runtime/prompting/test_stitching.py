from dataclasses import replace

import numpy as np
import pytest
import torch
from support import pictures
from tiny import HIDDEN

from visionbridge import Encoder, VisionBridgeError


@pytest.fixture(scope="module")
def encoder(tiled):
    return Encoder.load(tiled.bundle, "cpu")


@pytest.fixture(scope="module")
def features(encoder):
    return encoder.encode(pictures((96, 96), (96, 20)))


@pytest.fixture(scope="module")
def prompt(encoder, features):
    return encoder.prompt(["a<image>b", "none", "<image>c"], features)


@pytest.fixture(scope="module")
def table(tiled):
    return tiled.model.get_input_embeddings().weight.detach()


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda table: table.numpy(), np.float32),
        (lambda table: table.numpy().astype(np.float16), np.float16),
        (lambda table: lambda ids: table.numpy()[ids], np.float32),
        (lambda table: table.bfloat16(), torch.bfloat16),
        (lambda table: torch.nn.Embedding.from_pretrained(table.double()), torch.float64),
        (lambda table: lambda ids: table[ids], torch.float32),
    ],
)
def test_rows_replace_placeholders_in_the_kind_of_the_table(encoder, prompt, features, table, make, dtype):
    before = table.clone()
    expected = table.numpy()[prompt.input_ids]
    expected[prompt.input_ids == encoder.text.placeholder_id] = np.concatenate([f.embeddings for f in features])
    for ids in prompt, prompt.input_ids, prompt.input_ids.tolist():
        stitched = encoder.stitch(ids, features, make(table))
        assert stitched.dtype == dtype
        np.testing.assert_allclose(torch.as_tensor(stitched).float(), expected, rtol=0.01, atol=1e-4)
    assert torch.equal(table, before)


def test_one_row_of_ids_and_a_placeholder_beyond_the_table(encoder, prompt, features, table):
    ids = torch.from_numpy(prompt.input_ids[0])
    ids = ids.masked_fill(ids == encoder.text.placeholder_id, 99_999)
    stitched = encoder.stitch(ids, features[0], table, placeholder_id=99_999)
    assert torch.equal(stitched, encoder.stitch(prompt, features, table)[0])


def test_padding_and_positions(encoder):
    left, right = (encoder.prompt(["abc", "a"], padding_side=side) for side in ("left", "right"))
    assert left.attention_mask.tolist() == [[1, 1, 1, 1], [0, 0, 1, 1]]
    assert left.position_ids.tolist() == [[0, 1, 2, 3], [0, 0, 0, 1]]
    assert right.input_ids[1].tolist() == np.roll(left.input_ids[1], 2).tolist()


def test_a_mismatch_gives_both_numbers(encoder, prompt, features, table):
    with pytest.raises(VisionBridgeError, match=r"1 <image> placeholders, but 2 images"):
        encoder.prompt("<image>", features)
    with pytest.raises(VisionBridgeError, match=r"\[2, 0\] <image> placeholders, but \[1, 1\]"):
        encoder.prompt(["<image><image>", ""], [features[:1], features[1:]])
    with pytest.raises(VisionBridgeError, match=r"56 image placeholders, but the images have 40 rows"):
        encoder.stitch(prompt, features[:1], table)
    with pytest.raises(VisionBridgeError, match=r"48 wide, but the LLM's hidden size is 40"):
        encoder.stitch(prompt, features, table[:, :40])
    with pytest.raises(VisionBridgeError, match="vocabulary has 100"):
        encoder.stitch(prompt, features, table[:100])


def test_rows_may_not_run_from_one_prompt_into_the_next(encoder, prompt, features, table):
    for wrong in features[::-1], [features[:1], features[1:], []]:
        with pytest.raises(VisionBridgeError, match=r"\[40, 0, 16\] image placeholders"):
            encoder.stitch(prompt, wrong, table)


def test_another_llm_of_the_same_width_is_noticed_and_a_quantized_copy_is_not(encoder, prompt, features, table):
    other = torch.randn(table.shape, generator=torch.Generator().manual_seed(1))
    with pytest.raises(VisionBridgeError, match="not the LLM"):
        encoder.stitch(prompt, features, other)
    step = table.abs().amax(1, keepdim=True) / 7
    for embed, check in ((table / step).round() * step, True), (other, False):
        assert encoder.stitch(prompt, features, embed, check).shape == (*prompt.input_ids.shape, HIDDEN)


def test_rows_that_the_llms_dtype_cannot_hold_are_refused(encoder, prompt, features, table):
    large = [replace(image, embeddings=image.embeddings * 1e6) for image in features]
    for embed in table.half(), table.half().numpy():
        with pytest.raises(VisionBridgeError, match="overflow float16"):
            encoder.stitch(prompt, large, embed)
    with pytest.raises(VisionBridgeError, match="int8"):
        encoder.stitch(prompt, features, table.to(torch.int8))
