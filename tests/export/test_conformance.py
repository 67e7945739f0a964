"""What every family must do, against the unmodified model and its processor."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from support import pictures, reference_rows, relative_error

from visionbridge import Encoder
from visionbridge.integrations import transformers as integration

EDGES = st.one_of(st.integers(1, 8), st.integers(1, 900))
TEXTS = ["No image here, and a long text.", "One:\n<image>\nWhat?", "<image> or <image>?"]


@cache
def encoder_of(bundle):
    return Encoder.load(bundle, "cpu", cache_bytes=0)


@pytest.mark.parametrize(
    "sizes", [[(64, 96)], [(96, 64), (20, 120)], [(1, 1), (313, 3), (32, 32), (640, 480), (33, 700)]]
)
def test_rows(family, sizes):
    images = pictures(*sizes)
    for image, features in zip(images, encoder_of(family.bundle).encode(images), strict=True):
        assert relative_error(features.embeddings, reference_rows(family.model, family.processor, image)) < 1e-4


@given(EDGES, EDGES)
@example(313, 1)
def test_token_counts_and_ids(family, width, height):
    encoder, image = encoder_of(family.bundle), Image.new("RGB", (width, height))
    expected = family.processor(text=[TEXTS[1]], images=[[image]])["input_ids"][0]
    assert encoder.count_tokens(width, height) == list(expected).count(encoder.text.placeholder_id)
    assert encoder.prompt(TEXTS[1], encoder.encode([image])).input_ids[0].tolist() == list(expected)


@torch.no_grad()
def test_a_padded_batch_gives_each_rows_own_logits_at_prefill_and_three_steps(family):
    encoder, images = encoder_of(family.bundle), pictures((90, 60), (40, 100), (96, 96))
    llm = integration.load_llm(encoder)
    assert not any("vision" in name or "connector" in name or "projector" in name for name in llm.state_dict())
    features = encoder.encode(images)
    prompt = encoder.prompt(TEXTS, features)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours = integration.generate(llm, encoder, prompt, features, **options)
    prefill = llm(**integration.model_inputs(llm, encoder, prompt, features)).logits
    for row, shown in enumerate([None, [images[:1]], [images[1:]]]):
        inputs = family.processor(text=[TEXTS[row]], images=shown, return_tensors="pt")
        expected = family.model.generate(**inputs, **options)
        length = inputs.input_ids.shape[1]
        np.testing.assert_array_equal(ours.sequences[row, -length - 4 :], expected.sequences[0])
        torch.testing.assert_close(torch.stack(ours.logits)[:, row], torch.cat(expected.logits), atol=1e-3, rtol=0)
        torch.testing.assert_close(prefill[row, -length:], family.model(**inputs).logits[0], atol=1e-3, rtol=0)


def test_chat_gives_the_models_greedy_answer(family):
    encoder, images = encoder_of(family.bundle), pictures((90, 60), (40, 100))
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "{{ Which? }}"}]
    inputs = family.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    ids = family.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
    answer = integration.chat(integration.load_llm(encoder), encoder, "{{ Which? }}", encoder.encode(images), 8)
    assert answer == family.processor.decode(ids, skip_special_tokens=True) != ""
