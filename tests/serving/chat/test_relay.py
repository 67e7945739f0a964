"""`serve --llm URL`, with a stand-in for vLLM that records what it is sent. It proves nothing about vLLM."""

import asyncio
import base64
import io
import threading
from contextlib import contextmanager

import clips
import numpy as np
import openai
import pytest
from chatting import asking, client_of
from server import hosting, serving
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from support import encoded, pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.serving.chat import fetching
from visionbridge.serving.chat.settings import ChatSettings

IMAGES = pictures((120, 90), (50, 70))
KNOWN = dict.fromkeys(["model", "messages", "stream", "max_tokens", "tools", "mm_processor_kwargs"])
CHUNK = b'data: {"id": "1", "choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'


class Upstream:
    def __init__(self, tokenizer):
        self.tokenizer, self.status, self.bodies, self.keys = tokenizer, 200, [], []
        self.left, self.breaks = threading.Event(), False
        schema = {"components": {"schemas": {"ChatCompletionRequest": {"properties": KNOWN}}}}
        self.app = Starlette(
            routes=[
                Route("/v1/models", JSONResponse({"object": "list", "data": [{"id": "theirs"}]})),
                Route("/openapi.json", JSONResponse(schema)),
                Route("/tokenize", self.tokenize, methods=["POST"]),
                Route("/v1/chat/completions", self.complete, methods=["POST"]),
            ]
        )

    async def tokenize(self, request):
        return JSONResponse(
            {"tokens": self.tokenizer.encode((await request.json())["prompt"], add_special_tokens=False)}
        )

    async def complete(self, request):
        self.bodies.append(await request.json())
        self.keys.append(request.headers.get("authorization"))
        if self.bodies[-1].get("stream"):
            return StreamingResponse(self.chunks(), media_type="text/event-stream")
        return JSONResponse({"id": "1", "choices": [], "error": {"message": "Its own words"}}, self.status)

    async def chunks(self):
        try:
            yield CHUNK
            if self.breaks:
                raise ConnectionError
            await asyncio.sleep(600)
        finally:
            self.left.set()


@contextmanager
def relaying(own, hosts=(), **limits):
    upstream, encoder = Upstream(own.processor.tokenizer), Encoder.load(own.bundle, "cpu")
    with hosting(upstream.app) as theirs:
        settings = ChatSettings(f"{theirs.base_url}/v1", media_hosts=hosts)
        with serving(encoder, "ours", settings, **limits) as server:
            yield client_of(server, "ours"), upstream, encoder


def ask(client, *messages, **options):
    return client.chat.completions.create(model="theirs", messages=list(messages), **options)


def loaded(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


def test_images_become_embeddings_and_all_else_is_passed_on(exported, monkeypatch):
    monkeypatch.setenv("VISIONBRIDGE_LLM_API_KEY", "theirs")
    tools = [{"type": "function", "function": {"name": "f"}}]
    with relaying(exported("qwen3-vl")) as (client, upstream, encoder):
        ask(client, {"role": "system", "content": "Be."}, asking("Which?", *IMAGES), tools=tools)
        assert [model.id for model in client.models.list()] == ["theirs"]
    body = upstream.bodies[-1]
    assert (body["tools"], body["messages"][0], upstream.keys[-1]) == (
        tools,
        {"role": "system", "content": "Be."},
        "Bearer theirs",
    )
    *parts, question = body["messages"][1]["content"]
    assert question == {"type": "text", "text": "Which?"}
    for part, image in zip(parts, encoder.encode(IMAGES), strict=True):
        np.testing.assert_array_equal(
            loaded(part["image_embeds"]["image_embeds"]), np.hstack([image.embeddings, *image.deepstack])
        )
        assert part["image_embeds"]["image_grid_thw"] == [1, image.grid[0] * 2, image.grid[1] * 2]


def test_a_video_goes_as_video_embeds_or_is_refused_before_it_is_read(exported):
    file = clips.clip(frames=20)
    part = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64," + base64.b64encode(file).decode()}}
    message = asking("Which?", IMAGES[0])
    message["content"].insert(0, part)
    with relaying(exported("qwen2.5-vl")) as (client, upstream, encoder):
        ask(client, message)
    video, image, _ = upstream.bodies[-1]["messages"][0]["content"]
    assert (video["type"], image["type"], video["video_embeds"]["video_grid_thw"][0]) == (
        "video_embeds",
        "image_embeds",
        2,
    )
    np.testing.assert_array_equal(loaded(video["video_embeds"]["video_embeds"]), encoder.encode([file])[0].embeddings)
    part["video_url"]["url"] = "data:video/mp4;base64,AAAA"  # Reading this would give another error.
    with relaying(exported("llava-onevision")) as (client, upstream, _):
        with pytest.raises(openai.BadRequestError, match=r"no video_embeds.*VISIONBRIDGE_BUNDLE"):
            ask(client, message)
        assert len(upstream.bodies) == 1  # the check at the start


def test_a_stream_is_not_buffered_and_leaving_reaches_the_llm(exported):
    with relaying(exported("llava-clip")) as (client, upstream, _):
        with ask(client, asking("Hi"), stream=True) as stream:
            assert next(stream).choices[0].delta.content == "a" and not upstream.left.is_set()
        assert upstream.left.wait(30) and upstream.keys[-1] is None
        upstream.breaks = True
        with pytest.raises(openai.APIError, match="did not answer"):
            list(ask(client, asking("Hi"), stream=True))


def test_errors_and_what_a_client_may_not_pass_on(exported):
    with relaying(exported("llava-clip")) as (client, upstream, _):
        for part in {"type": "image_embeds", "image_embeds": "AAAA"}, {"image_url": "file:///a"}, {"type": "audio_url"}:
            with pytest.raises(openai.BadRequestError, match="has the type"):
                ask(client, {"role": "user", "content": [part]})
        for name in "mm_processor_kwargs", "temprature":
            with pytest.raises(openai.BadRequestError, match=name):
                ask(client, asking("Hi"), extra_body={name: 1})
        assert len(upstream.bodies) == 1  # the check at the start
        ask(client, {"role": "user", "content": [{"type": "text", "text": "Hi", "image_url": "file:///a"}]})
        assert upstream.bodies[-1]["messages"][0]["content"] == [{"type": "text", "text": "Hi"}]
        for upstream.status, status, words in (404, 404, "Its own words"), (401, 502, "did not answer"):
            with pytest.raises(openai.APIStatusError, match=words) as caught:
                ask(client, asking("Hi"))
            assert caught.value.status_code == status


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "cause"),
    [
        ("llava-clip", "llava-clip", 400, "--enable-mm-embeds"),
        ("llava-clip", "qwen2-vl", 200, "another model"),
        ("gemma3", "gemma3", 200, "VISIONBRIDGE_BUNDLE"),
        ("smolvlm", "smolvlm", 200, "VISIONBRIDGE_BUNDLE"),
    ],
)
def test_a_server_that_would_not_take_the_embeddings_stops_the_start(exported, ours, theirs, status, cause):
    upstream = Upstream(exported(theirs).processor.tokenizer)
    upstream.status, encoder = status, Encoder.load(exported(ours).bundle, "cpu")
    with hosting(upstream.app) as server, pytest.raises(VisionBridgeError, match=cause):
        serving(encoder, chat=ChatSettings(str(server.base_url))).__enter__()


def test_an_image_is_fetched_only_from_a_listed_host_and_within_limits(exported, monkeypatch):
    visits = []

    async def files(request):
        visits.append((request.url.port, name := request.path_params["name"]))
        assert "cookie" not in request.headers and "authorization" not in request.headers
        if name == "slow":
            await asyncio.sleep(1)
        if name == "away":
            return RedirectResponse(f"{other.base_url}/photo")
        if name in ("moved", "loop"):
            return RedirectResponse("photo" if name == "moved" else "loop", headers={"Set-Cookie": "a=b"})
        if name == "endless":
            return StreamingResponse(bytes(2**16) for _ in range(64))
        return Response(encoded(IMAGES[0]), 200 if name == "photo" else 404)

    app = Starlette(routes=[Route("/{name}", files)])
    with hosting(app) as listed, hosting(app) as other:
        host = f"127.0.0.1:{listed.base_url.port}"
        with relaying(exported("llava-clip"), [host], max_body=2**20) as (client, upstream, encoder):
            ask(client, asking("?", f"http://{host}/moved"))
            sent = upstream.bodies[-1]["messages"][0]["content"][0]["image_embeds"]
            np.testing.assert_array_equal(loaded(sent), encoder.encode(IMAGES[:1])[0].embeddings)
            for url, cause in [
                (f"{other.base_url}/photo", "--media-host"),
                (f"http://{host}@127.0.0.1:{other.base_url.port}/photo", "--media-host"),
                (f"http://{host}/away", "A redirect of"),
                (f"http://{host}/loop", "over 3 times"),
                (f"http://{host}/missing", "answered 404"),
                (f"http://{host}/endless", "may have 1048576 bytes"),
                (f"http://{host}/slow", "took over"),
            ]:
                monkeypatch.setattr(fetching, "SECONDS", 0.2 if "slow" in url else 60)
                with pytest.raises(openai.APIStatusError, match=cause):
                    ask(client, asking("?", url))
        assert {port for port, _ in visits} == {listed.base_url.port}
        assert sum(name == "loop" for _, name in visits) == 4
        with (
            relaying(exported("llava-clip")) as (client, _, _),
            pytest.raises(openai.BadRequestError, match="--media-host"),
        ):
            ask(client, asking("?", f"http://{host}/photo"))
