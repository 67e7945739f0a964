"""Videos through the service and its chat routes."""

import base64
import threading

import clips
import numpy as np
import openai
import pytest
from chatting import client_of, shown
from server import connect, metric, request_of, serving
from support import pictures, wait_until

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.integrations import transformers as integration
from visionbridge.serving.chat.settings import ChatSettings
from visionbridge.serving.client import Client

FILE, IMAGE = clips.clip(frames=60, fps=10), pictures((70, 100))[0]


def test_the_service_gives_what_the_encoder_does(exported):
    encoder, given = Encoder.load(exported("llava-onevision").bundle, "cpu"), [IMAGE, Video(FILE, frames=3, start=1)]
    with serving(encoder) as server, Client(str(server.base_url)) as client:
        for found, expected in zip(client.encode(given, together=True), encoder.encode([given])[0], strict=True):
            np.testing.assert_equal(vars(found), vars(expected))
        with pytest.raises(VisionBridgeError, match="one choice of frames"):
            client.encode([FILE, given[1]])
        for body, query, cause in (FILE[:-900], {}, "Cannot read video 0"), (FILE, {"fps": "x"}, "must be numbers"):
            reply = server.post("/v1/encode", content=body, params=query)
            assert reply.status_code == 400 and cause in reply.json()["detail"]


def test_decoding_counts_in_the_budget(exported):
    large = clips.clip(frames=[np.zeros((1080, 1920, 3), np.uint8)] * 2)
    with serving(Encoder.load(exported("smolvlm").bundle, "cpu"), max_memory=2**25) as server:
        assert [server.post("/v1/encode", content=file).status_code for file in (FILE, large)] == [200, 413]


def test_a_clip_is_given_up_when_its_client_leaves(exported, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.host._WINDOW_BYTES", 1)
    encoder, batches, go = Encoder.load(exported("gemma4").bundle, "cpu", threads=1), [], threading.Event()
    run, read = encoder.tower.run_batch, encoder.run
    encoder.tower.run_batch = lambda batch: batches.append(len(batch)) or (go.wait(60) and run(batch))
    encoder.run = lambda requests: setattr(requests[0].cancelled, "set", lambda: cancel(requests[0])) or read(requests)

    def cancel(request):
        threading.Event.set(request.cancelled)
        go.set()

    with serving(encoder) as server:
        with connect(server.base_url.port, request_of(FILE)):
            wait_until(lambda: batches)
        wait_until(lambda: metric(server, 'requests_total{status="499"}') == 1)
        assert sum(batches) < 8 and metric(server, "reserved_bytes") == 0


def test_the_openai_client_sends_a_video_beside_an_image(exported, tmp_path):
    own = exported("qwen2.5-vl")
    encoder, url = Encoder.load(own.bundle, "cpu"), "data:video/mp4;base64," + base64.b64encode(FILE).decode()
    features = encoder.encode([IMAGE, Video(FILE, fps=1)])
    expected = integration.chat(integration.load_llm(encoder), encoder, "What?", features, 5)
    with serving(encoder, chat=ChatSettings(str(own.checkpoint), "tiny")) as server:

        def ask(video):
            messages = [{"role": "user", "content": [shown(IMAGE), video, {"type": "text", "text": "What?"}]}]
            return client_of(server).chat.completions.create(
                model="tiny", messages=messages, temperature=0, max_tokens=5
            )

        assert ask({"type": "video_url", "video_url": {"url": url, "fps": 1}}).choices[0].message.content == expected
        IMAGE.save(path := tmp_path / "a.png")
        for part in {"type": "video", "path": str(path)}, {"type": "video", "video": [str(path)], "timestamps": [0]}:
            with pytest.raises(openai.BadRequestError, match="URL"):
                ask(part)
