"""`serve --llm` with a model in transformers, through the real `openai` client."""

import logging
import threading
from logging.handlers import BufferingHandler

import numpy as np
import openai
import pytest
from chatting import asking, client_of
from server import connect, metric, serving
from support import pictures, wait_until

from visionbridge import Encoder
from visionbridge.integrations import generation
from visionbridge.integrations.generation import Sampler, Sampling
from visionbridge.serving.chat.settings import ChatSettings

IMAGES = pictures((120, 90), (50, 70))
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def served(tiled):
    settings = ChatSettings(str(tiled.checkpoint), model_name="tiny", context=400)
    with serving(Encoder.load(tiled.bundle, "cpu"), "secret", settings) as server:
        server.headers["Authorization"] = "Bearer secret"
        yield server


def complete(server, messages=HELLO, **options):
    return client_of(server, "secret").chat.completions.create(**{"model": "tiny", "messages": messages, **options})


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma3", "gemma4", "llava-onevision"])
def test_three_turns_equal_transformers_streamed_or_not(exported, name):
    own, messages = exported(name), []
    with serving(Encoder.load(own.bundle, "cpu"), chat=ChatSettings(str(own.checkpoint), "tiny")) as server:
        for turn in asking("What?", IMAGES[0]), asking("And this?", IMAGES[1]), asking("Both?"):
            messages.append(turn)
            inputs = own.processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            length = inputs.input_ids.shape[1]
            expected = own.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, length:]
            options = {"temperature": 0, "max_tokens": 6}
            whole = complete(server, messages, **options)
            *chunks, usage = complete(server, messages, stream=True, stream_options={"include_usage": True}, **options)
            text = own.processor.decode(expected).removesuffix("</s>")
            assert whole.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in chunks) == text
            assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (length, len(expected))
            assert usage.usage == whole.usage and chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
            messages.append({"role": "assistant", "content": [{"type": "text", "text": "It is."}]})


def test_earlier_images_are_not_encoded_again(tiled):
    encoder, tiles = Encoder.load(tiled.bundle, "cpu"), []
    run = encoder.tower.run_batch
    encoder.tower.run_batch = lambda batch: tiles.append(len(batch)) or run(batch)
    with serving(encoder, chat=ChatSettings(str(tiled.checkpoint), "tiny")) as server:
        complete(server, [asking("What?", IMAGES[0])], max_tokens=1)
        first = sum(tiles)
        complete(server, [asking("What?", IMAGES[0]), asking("Sure?")], max_tokens=1)
    assert 0 < first == sum(tiles)


def test_finish_reasons_and_stop_strings(served, tiled):
    letter, end = tiled.processor.tokenizer.convert_tokens_to_ids(["x", "</s>"])
    for options, expected in [
        ({"logit_bias": {letter: 100}, "max_completion_tokens": 3}, ("xxx", "length", 3)),
        ({"logit_bias": {letter: 100}, "stop": ["y", "xx"]}, ("", "stop", 2)),
        ({"logit_bias": {letter: 100}, "stop": "xy", "max_tokens": 2}, ("xx", "length", 2)),
        ({"logit_bias": {end: 100}, "max_tokens": 1}, ("", "stop", 1)),
    ]:
        found = complete(served, **options)
        assert (
            found.choices[0].message.content,
            found.choices[0].finish_reason,
            found.usage.completion_tokens,
        ) == expected
    full = complete(served, [{"role": "user", "content": "a" * 370}], logit_bias={letter: 100})
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 400)


def test_a_seed_repeats_a_sample(served):
    texts = [
        complete(served, seed=seed, temperature=2, max_tokens=12).choices[0].message.content for seed in (1, 1, -2)
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1e-320}, [1, 0, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    sample = Sampler(Sampling(**{"temperature": 1, "seed": 0, **options}))
    found = np.bincount([sample(np.log([0.5, 0.3, 0.15, 0.05])) for _ in range(2000)], minlength=4) / 2000
    assert np.abs(found - expected).max() < 0.03 and ((found == 0) == (np.array(expected) == 0)).all()


def test_penalties_count_what_was_generated():
    for options, expected in ({"presence_penalty": 2}, [0, 1, 0, 0]), ({"frequency_penalty": 0.6}, [0, 0, 1, 0]):
        sample = Sampler(Sampling(**options))
        assert [sample(np.array([1.0, 0.0])) for _ in range(4)] == expected


@pytest.mark.parametrize(
    ("options", "status", "code", "param"),
    [
        ({"n": 2}, 400, "unsupported_parameter", "n"),
        ({"logprobs": True}, 400, "unsupported_parameter", "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "unsupported_parameter", "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter", "response_format"),
        ({"extra_body": {"temprature": 0}}, 400, "unsupported_parameter", "temprature"),
        ({"temperature": 3}, 400, None, "temperature"),
        ({"max_tokens": "5"}, 400, None, "max_tokens"),
        ({"logit_bias": {10**6: 1}, "stream": True}, 400, None, None),
        ({"model": "gpt-4o"}, 404, "model_not_found", "model"),
        ({"messages": [{"role": "user", "content": "a" * 400}]}, 400, "context_length_exceeded", "messages"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "context_length_exceeded", "messages"),
        ({"messages": [asking("?", *IMAGES * 8)], "stream": True}, 400, "context_length_exceeded", "messages"),
        ({"messages": [asking("?", "data:image/png;base64,AAAA")]}, 400, None, None),
        ({"messages": [asking("?", *["data:,"] * 65)]}, 413, None, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_openais_form(served, options, status, code, param):
    with pytest.raises(openai.APIStatusError) as caught:
        complete(served, **options)
    assert (caught.value.status_code, caught.value.code, caught.value.param) == (status, code, param)
    assert caught.value.type == "invalid_request_error"


def test_defaults_that_clients_send_are_taken(served):
    options = {"n": 1, "logprobs": False, "tools": [], "stop": None, "user": "me", "response_format": {"type": "text"}}
    assert complete(served, max_tokens=1, **options).usage.completion_tokens == 1


def test_a_client_never_names_a_local_file(served, tmp_path):
    IMAGES[0].save(path := tmp_path / "a.png")
    for url in str(path), path.as_uri():
        for part in {"type": "image_url", "image_url": {"url": url}}, {"type": "image", "path": url}:
            with pytest.raises(openai.BadRequestError, match="not opened here"):
                complete(served, [{"role": "user", "content": [part]}])


def test_the_key_the_models_the_metrics_and_the_log(served, caplog, monkeypatch):
    for call in lambda c: c.models.list(), lambda c: c.chat.completions.create(model="tiny", messages=HELLO):
        with pytest.raises(openai.AuthenticationError) as caught:
            call(client_of(served, "wrong"))
        assert caught.value.code == "invalid_api_key"
    assert [model.id for model in client_of(served, "secret").models.list()] == ["tiny"]
    assert served.post("/v1/chat/completions", content=b"{").json()["error"]["message"].startswith("The body must be")
    wait_until(lambda: metric(served, "queue") == 0)
    monkeypatch.setattr(logging.getLogger("visionbridge.requests"), "handlers", [log := BufferingHandler(100)])
    before = metric(served, "generated_tokens_total")
    with caplog.at_level(logging.INFO, "visionbridge.requests"):
        complete(served, [asking("A private matter", IMAGES[0])], max_tokens=2, temperature=0)
        wait_until(lambda: metric(served, "generated_tokens_total") == before + 2)
    (line,) = [record.getMessage() for record in log.buffer]
    assert line.startswith("/v1/chat/completions 200 ") and line.endswith("images=1 image_tokens=40 generated_tokens=2")
    assert metric(served, "reserved_bytes") == 0


class Endless:
    """An LLM that says `x` until it is stopped, or fails after a few."""

    context, stop_ids, vocabulary = None, (), 300

    def __init__(self, letter, fails=False):
        self.logits, self.fails, self.runs, self.ended = np.eye(300)[letter] * 99, fails, 0, threading.Event()

    def generate(self, prompt, features, choose):
        self.runs += 1
        while choose(self.logits) is not None and not self.ended.wait(0.002):
            if self.fails:
                raise RuntimeError("/secret/path")
        self.ended.set()


@pytest.mark.parametrize("stream", [b"true", b"false"])
def test_generation_stops_when_the_client_leaves(tiled, monkeypatch, stream):
    llm = Endless(tiled.processor.tokenizer.convert_tokens_to_ids("x"))
    monkeypatch.setattr(generation, "load_language_model", lambda *_: llm)
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "stream": %b}' % stream
    request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with serving(Encoder.load(tiled.bundle, "cpu"), chat=ChatSettings("any")) as server:
        with connect(server.base_url.port, request):
            wait_until(lambda: llm.runs)
            with connect(server.base_url.port, request):
                wait_until(lambda: metric(server, "queue") == 2)
            wait_until(lambda: metric(server, "queue") == 1)
            assert not llm.ended.is_set()
        assert llm.ended.wait(30)
        wait_until(lambda: metric(server, 'requests_total{status="499"}') == 2)
        assert (llm.runs, metric(server, "reserved_bytes")) == (1, 0)


def test_a_failure_in_mid_stream_is_an_error_and_not_an_ending(tiled, monkeypatch):
    llm = Endless(tiled.processor.tokenizer.convert_tokens_to_ids("x"), fails=True)
    monkeypatch.setattr(generation, "load_language_model", lambda *_: llm)
    with serving(Encoder.load(tiled.bundle, "cpu"), chat=ChatSettings("any", "tiny")) as server:
        for stream in True, False:
            with pytest.raises(openai.APIError, match="log has the cause") as caught:
                list(complete(server, stream=stream))
            assert caught.value.type == "server_error" and "secret" not in str(caught.value.body)
