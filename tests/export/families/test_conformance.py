"""What every family must do, against the unmodified model and its processor."""

import shutil
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from own import QUESTION, marker_of, own_inputs, own_model, reference_rows
from PIL import Image
from support import pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify
from visionbridge.runtime import build_engine

EDGES = st.one_of(st.integers(1, 8), st.integers(1, 120), st.integers(1, 900))
TEXTS = ["No image here, and a long text.", "One:\n<image>\nWhat?", "<image> or <image>?"]
STEPS = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
# With cells of 8 pixels, these are grids of 4 x 6, 6 x 4, 2 x 12 and 12 x 8.
GRIDS = [(48, 32), (32, 48), (96, 16), (64, 96)]


@cache
def encoder_of(bundle, precision="fp32"):
    return Encoder.load(bundle, "cpu", precision, cache_bytes=0)


@cache
def llm_of(bundle):
    return integration.load_llm(encoder_of(bundle))


def marked(family, texts):
    return [text.replace("<image>", marker_of(family.processor)) for text in texts]


def all_rows(image):
    return np.concatenate([image.embeddings, *(() if image.deepstack is None else image.deepstack)])


@pytest.mark.parametrize(
    "sizes",
    [
        [(64, 96)],
        GRIDS,
        [(48, 32)] * 5,
        [(2, 2), (17, 9), (313, 9), (32, 32), (640, 480), (33, 700), (640, 480), (190, 100)],
    ],
)
def test_rows(family, sizes):
    images = pictures(*sizes)
    features = encoder_of(family.bundle).encode(images, prompt=QUESTION)
    expected = [reference_rows(family.model, family.processor, image) for image in images]
    assert compare_embeddings(zip(map(all_rows, features), expected, strict=True), "fp32").failures == ()


def test_int8_rows(family):
    images = pictures((150, 100), (40, 90))
    features = encoder_of(family.bundle, "int8").encode(images, prompt=QUESTION)
    pairs = [
        (all_rows(f), reference_rows(family.model, family.processor, i)) for f, i in zip(features, images, strict=True)
    ]
    assert compare_embeddings(pairs, "int8").failures == ()
    assert not compare_embeddings(pairs, "fp32").passed


@given(EDGES, EDGES)
@example(1, 1)
@example(313, 1)
@example(313, 3)
@example(1, 199)
def test_token_counts_and_ids(family, width, height):
    encoder, image = encoder_of(family.bundle), Image.new("RGB", (width, height))
    try:
        expected = own_inputs(family.model, family.processor, TEXTS[1], [image])["input_ids"][0].tolist()
    except (ValueError, RuntimeError, ZeroDivisionError):
        for refusing in (lambda: encoder.count_tokens(width, height)), (lambda: encoder.encode([image])):
            with pytest.raises(VisionBridgeError, match="too thin"):
                refusing()
        return
    (text,) = marked(family, TEXTS[1:2])
    features = encoder.encode([image], prompt=text)
    assert encoder.prompt(text, features).input_ids[0].tolist() == expected
    assert encoder.count_tokens(width, height) == len(features[0].embeddings)
    if encoder.text.layout.place != "cross_attention":
        assert encoder.count_tokens(width, height) == expected.count(encoder.text.placeholder_id)


@pytest.mark.needs("generation")
@torch.no_grad()
def test_a_padded_batch_gives_each_rows_own_logits_at_prefill_and_three_steps(family):
    encoder, llm, images = encoder_of(family.bundle), llm_of(family.bundle), pictures((90, 60), (40, 100), (96, 96))
    assert not any(part in name for name in llm.state_dict() for part in ("vis", "connector", "projector", "qformer"))
    groups, texts = [[], images[:1], images[1:]], marked(family, TEXTS)
    features = encoder.encode(groups, prompt=texts)
    prompt = encoder.prompt(texts, features)
    ours = integration.generate(llm, encoder, prompt, features, **STEPS)
    if not llm.config.is_encoder_decoder:
        prefill = llm(**integration.model_inputs(llm, encoder, prompt, features)).logits
    for row, shown in enumerate(groups):
        model, inputs = own_model(family.model, own_inputs(family.model, family.processor, TEXTS[row], shown))
        expected = model.generate(**inputs, **STEPS)
        np.testing.assert_array_equal(ours.sequences[row, -expected.sequences.shape[1] :], expected.sequences[0])
        torch.testing.assert_close(torch.stack(ours.logits)[:, row], torch.cat(expected.logits), atol=1e-3, rtol=0)
        if not llm.config.is_encoder_decoder:
            logits = model(**inputs).logits[0]
            torch.testing.assert_close(prefill[row, -len(logits) :], logits, atol=1e-3, rtol=0)


@pytest.mark.needs("generation")
@torch.no_grad()
def test_beam_search_gives_the_models_own_answer_and_leaves_the_rows_alone(family):
    if family.model.config.model_type in ("internvl", "idefics") and transformers.__version__.startswith("5.17."):
        pytest.skip("its own beam search mixes InternVL's tiles up, and miscounts Idefics' vocabulary")
    start = "<|vision_start|>" * ("qwen" in family.model.config.model_type)  # by which 5.17 counts a beam's images
    asked = TEXTS[1].replace("<image>", start + "<image>")
    encoder, images, (text,) = encoder_of(family.bundle), pictures((90, 60)), marked(family, [asked])
    features = encoder.encode(images, prompt=text)
    before, options = all_rows(features[0]), {"num_beams": 3, "max_new_tokens": 4}
    ours = integration.generate(llm_of(family.bundle), encoder, encoder.prompt(text, features), features, **options)
    expected = family.model.generate(**own_inputs(family.model, family.processor, asked, images), **options)
    assert ours.tolist() == expected.tolist()
    np.testing.assert_array_equal(all_rows(features[0]), before)


@pytest.mark.needs("generation")
def test_chat_gives_the_models_greedy_answer(family):
    encoder, images, question = encoder_of(family.bundle), pictures((90, 60), (40, 100)), "{{ Which? }}"
    if family.processor.chat_template is None:
        inputs = own_inputs(family.model, family.processor, "<image><image>" + question, images)
    else:
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = family.processor.apply_chat_template([{"role": "user", "content": content}], **options)
    ids = family.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    start = 1 if llm_of(family.bundle).config.is_encoder_decoder else inputs["input_ids"].shape[1]
    expected = family.processor.decode(ids[start:]).removesuffix("</s>")
    (features,) = encoder.encode([images], prompt=question)
    assert integration.chat(llm_of(family.bundle), encoder, question, features, 8) == expected != ""


@pytest.mark.needs("generation", "blocks")
def test_verify_passes_every_stage_and_draws_its_page(family, tmp_path):
    images, page = pictures((200, 150), (60, 300)), tmp_path / "page.html"
    report = verify(family.bundle, images, "cpu", "fp32,fp16", answers=True, max_new_tokens=16, page=page)
    report.check()
    for variant in report.variants:
        assert {"pixels", "prompt", f"{variant.precision} answers", "image use"} <= {g.gate for g in variant.gates}
        assert any(layer.name.endswith(".1") for layer in variant.layers)
    assert page.read_text().count("<img") >= 4


@pytest.mark.needs("blocks")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_builds_with_fused_attention(family, precision, tmp_path):
    folder = shutil.copytree(family.bundle, tmp_path / "moved")
    graph = ir.load(folder / f"{precision}.onnx").graph
    attentions = [node for node in graph if node.op_type == "Attention"]
    assert attentions and {node.inputs[0].dtype for node in attentions} == {ir.DataType.FLOAT16}
    assert not any(node.domain or node.op_type == "Softmax" for node in graph)
    # A mask is for a window of fixed size, never for a whole picture.
    assert all(isinstance(mask.shape[-1], int) for node in attentions for mask in node.inputs[3:] if mask is not None)
    engine = build_engine(folder, precision)
    assert engine.fused_attention and all(profile.memory > 0 for profile in engine.profiles)
