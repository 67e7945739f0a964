"""Prompts from chat templates, and the text of answers."""

import published
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from published import edit_json
from support import pictures
from tiny import MODELS

from visionbridge import Bridge, Encoder
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify
from visionbridge.runtime.prompting.answers import TextStream
from visionbridge.runtime.prompting.templates import ChatTemplate

IMAGES = pictures((120, 90))
TABLE = "<row_1_col_1>R<row_1_col_2>U"
TEMPLATE = "{% for m in messages %}<s>{{ m.content[0].text }}<end_of_utterance>\n{% endfor %}"


@pytest.mark.parametrize("name", ["gemma3", "llava-clip", "idefics", "instructblip"])
def test_the_first_token_is_there_once_whether_or_not_a_template_wrote_it(name, exported):
    encoder = Encoder.load(exported(name).bundle, "cpu")
    text = f"Look: {encoder.text.image_marker}Why?"
    features = encoder.encode(IMAGES * 2, prompt="Look: Why?")
    plain, templated = encoder.prompt([text, "<s>" + text], features).input_ids.tolist()
    assert plain == templated and plain.count(1) == 1
    counts = [
        encoder.prompt("<s>" + text, features[:1], "left", add).input_ids.tolist()[0].count(1) for add in (False, True)
    ]
    assert counts == [1, 2]


@pytest.mark.parametrize("stops", [[], [2], [2, 200]])
def test_only_tokens_that_end_a_turn_are_dropped(stops, tiled):
    bridge = Bridge(tiled.bundle)
    bridge.template = ChatTemplate(TEMPLATE, bridge.text, [], knows_images=True)
    reader, ids = bridge.answer_reader(stops), bridge.tokenize(f"{TABLE}\n<end_of_utterance></s>")
    assert reader.text(ids) == TABLE + "\n"
    assert [reader.is_whole(ids[:length]) for length in (-2, -1, None)] == [False, True, True]
    stream = reader.stream()
    assert "".join(map(stream.add, ids)) == TABLE + "\n"


@given(st.text("abé€😀 ", max_size=30), st.lists(st.text("abé😀", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_the_whole_text_up_to_a_stop_string(text, stops):
    data, pieces = text.encode(), []
    stream = TextStream(lambda ids: bytes(ids).decode(errors="replace"), stops)
    for index, byte in enumerate(data):
        pieces.append(stream.add(byte, index == len(data) - 1))
        if stream.has_stopped:
            break
    # The first stop string to be complete wins.
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert ("".join(pieces), stream.has_stopped) == (text[: min(ends)[1]] if ends else text, bool(ends))


@pytest.fixture
@torch.no_grad()
def scripted(tmp_path):
    """An LLM that answers with markup and 40 letters, each token following from the one before, and has no cache."""
    model, processor = MODELS["idefics3"]()
    answer = TABLE + "abcdefghijklmnopqrstuvwxyz0123456789+-*/"
    ids = processor.tokenizer.encode(f":{answer}</s>", add_special_tokens=False)
    table, layer = model.get_input_embeddings().weight, model.model.text_model.layers[0]
    layer.mlp.down_proj.weight.zero_()
    layer.self_attn.o_proj.weight.mul_(0.2)
    model.lm_head.weight.zero_()
    model.lm_head.weight[ids[1:]] = model.model.text_model.norm(table[ids[:-1]]) / 8
    published.save("idefics3", model, processor, tmp_path / "scripted")
    edit_json(tmp_path / "scripted/generation_config.json", lambda config: config.update(use_cache=False))
    return tmp_path / "scripted", answer


def test_chat_keeps_markup_and_says_when_it_cuts_an_answer(run, tiled, scripted):
    command = "chat", tiled.bundle, "photo.png", "--prompt", "Read.", "--llm", scripted[0]
    whole, cut = run(*command), run(*command, "--max-new-tokens", 3)
    assert (whole.out, "was cut" in whole.err) == (scripted[1] + "\n", False)
    assert (cut.out, "was cut at 3 tokens" in cut.err) == ("<row_1_col_1>R<row_1_col_2>\n", True)


def test_generation_uses_the_cache_even_if_the_checkpoint_turns_it_off(tiled, scripted):
    encoder, lengths = Encoder.load(tiled.bundle, "cpu"), []
    llm = integration.load_llm(encoder, scripted[0])
    assert llm.generation_config.use_cache is False
    llm.model.text_model.norm.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    integration.chat(llm, encoder, "Read.", encoder.encode(IMAGES), 4)
    assert lengths[1:] == [1, 1, 1]


def test_verify_follows_the_whole_answer_or_says_where_it_stopped(tiled, scripted):
    for options, tokens, cut in ({}, 45, 0), ({"max_new_tokens": 10}, 10, 1):
        report = verify(tiled.bundle, IMAGES, "cpu", answers=True, llm=scripted[0], questions=["Read."], **options)
        (gate,) = [gate for gate in report.variants[0].gates if gate.gate == "fp32 answers"]
        assert (gate.metrics["tokens"], gate.metrics["cut_answers"], len(report.notes)) == (tokens, cut, cut)
        assert report.variants[0].images[0].answers[0].ours == scripted[1][: len(TABLE) + tokens - 4]
