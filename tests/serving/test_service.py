import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from safetensors.numpy import load
from server import metric, serving
from support import encoded, pictures, wait_until, with_orientation

from visionbridge import Bridge, Encoder, VisionBridgeError
from visionbridge.integrations import transformers as integration
from visionbridge.serving.client import Client

IMAGES = pictures(*[(40 + 9 * index, 200 - 7 * index) for index in range(16)])
FILES = [encoded(image) for image in IMAGES]


@pytest.fixture
def held(tiled):
    """An encoder whose calls wait until they are let go, and the number of images in each."""
    encoder, go, calls = Encoder.load(tiled.bundle, "cpu", cache_bytes=0), threading.Event(), []
    run = encoder.run
    encoder.run = lambda jobs, on_device=False: calls.append(len(jobs)) or (go.wait(60) and run(jobs))
    yield encoder, go, calls
    go.set()


def test_the_client_gets_what_encode_gives_for_every_family(family):
    encoder, images = Encoder.load(family.bundle, "cpu", cache_bytes=0), [with_orientation(IMAGES[0], 6), IMAGES[5]]
    (expected,) = encoder.encode([images], prompt="Où?")
    with serving(encoder) as server, Client(str(server.base_url)) as client:
        found = client.encode(images, prompt="Où?", together=True)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_equal(vars(ours), vars(theirs))
    prompts = [
        integration.chat_prompt(*pair) for pair in ((Bridge(family.bundle), "Où?", found), (encoder, "Où?", expected))
    ]
    np.testing.assert_equal(*map(vars, prompts))


def test_a_raw_body_with_a_budget_and_the_other_routes(exported):
    encoder = Encoder.load(exported("qwen3-vl").bundle, "cpu")
    with serving(encoder) as server:
        tensors = load(server.post("/v1/encode?max_tokens=9&reduction=select", content=FILES[0]).content)
        assert {name: x.shape for name, x in tensors.items()} == {
            "0": (9, 48),
            "0/deepstack": (2, 9, 48),
            "0/kept": (9,),
        }
        assert server.get("/health").json() == {"status": "ok", "backend": "cpu", "precision": "fp32"}
        assert metric(server, 'requests_total{status="200"}') == 1
        described = server.get("/openapi.json").json()["paths"]["/v1/encode"]["post"]
        assert "multipart/form-data" in described["requestBody"]["content"] and "429" in described["responses"]


def test_bad_requests_name_their_cause_and_no_path_is_opened(exported, tmp_path):
    (tmp_path / "secret.png").write_bytes(FILES[0])
    multipart, path = {"content-type": "multipart/form-data; boundary=b"}, str(tmp_path / "secret.png")
    part = b'--b\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n' + FILES[0]
    with serving(Encoder.load(exported("qwen2-vl").bundle, "cpu"), max_body=200_000) as server:
        for request, status, cause in [
            ({"content": b""}, 400, "no image"),
            ({"content": path}, 400, "not a JPEG"),
            ({"files": {"image": (None, path)}}, 400, "not a JPEG"),
            ({"content": FILES[0], "params": {"path": path}}, 400, "Unknown setting 'path'"),
            ({"content": FILES[0], "params": {"max_tokens": "-1"}}, 400, "whole number"),
            ({"content": FILES[0][:-900]}, 400, "truncated"),
            ({"content": encoded(*pictures((313, 1)))}, 400, "too thin"),
            ({"content": part + b"\r\n" + part, "headers": multipart}, 400, "before its last boundary"),
            ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "not valid"),
            ({"files": [("image", b"x")] * 65}, 413, "64 images"),
            ({"content": bytes(200_001)}, 413, "200000 bytes"),
            ({"content": iter([bytes(150_000)] * 2)}, 413, "200000 bytes"),
        ]:
            reply = server.post("/v1/encode", **request)
            assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text
        assert server.post("/v1/encode", content=encoded(*pictures((1, 1)))).status_code == 200
        assert metric(server, "queue") == 0


def test_requests_are_batched_by_tokens_and_a_bad_one_fails_alone(held, tiled):
    (encoder, go, calls), files = held, [*FILES[:9], FILES[9][:-900], b"junk", *FILES[10:]]
    with serving(encoder, batch_tokens=100) as server, ThreadPoolExecutor(len(files)) as pool:
        replies = [pool.submit(server.post, "/v1/encode", content=file) for file in files]
        wait_until(lambda: metric(server, "queue") + metric(server, 'requests_total{status="400"}') == len(files))
        go.set()
        replies = [reply.result() for reply in replies]
    assert [reply.status_code for reply in replies] == [200] * 9 + [400] * 2 + [200] * 6
    assert 3 <= max(calls) <= 7  # an image has 16 to 40 tokens
    solo = Encoder.load(tiled.bundle, "cpu")
    for file, reply in zip(files, replies, strict=True):
        if reply.is_success:
            np.testing.assert_allclose(load(reply.content)["0"], solo.encode([file])[0].embeddings, atol=1e-5)


def test_a_full_queue_answers_429_and_work_for_a_client_that_left_is_dropped(held):
    encoder, go, calls = held
    with serving(encoder, max_queue=3) as server, ThreadPoolExecutor(2) as pool:
        busy = []
        for count in 1, 2:
            busy.append(pool.submit(server.post, "/v1/encode", content=FILES[0]))
            wait_until(lambda count=count: len(calls) == count)
        with socket.create_connection(("127.0.0.1", server.base_url.port)) as leaving:
            leaving.sendall(
                b"POST /v1/encode HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(FILES[1]) + FILES[1]
            )
            wait_until(lambda: metric(server, "queue") == 3)
            refused = server.post("/v1/encode", content=FILES[0])
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            with Client(str(server.base_url), retries=1) as client, pytest.raises(VisionBridgeError, match="429"):
                client.encode(FILES[0])
        wait_until(lambda: metric(server, "queue") == 2)
        go.set()
        assert [reply.result().status_code for reply in busy] == [200, 200]
    assert calls == [1, 1]


def test_a_key_guards_all_but_health(tiled):
    with serving(Encoder.load(tiled.bundle, "cpu"), "sésame") as server:
        assert [server.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
        for key in None, "other":
            with Client(str(server.base_url), key) as client, pytest.raises(VisionBridgeError, match="401"):
                client.encode(FILES[0])
        with Client(str(server.base_url), "sésame") as client:
            assert len(client.encode(FILES[:2])) == 2


def test_the_command_refuses_an_open_address_and_a_taken_port(run, tiled):
    for key in [], ["--api-key", " "]:
        done = run("serve", tiled.bundle, "--host", "0.0.0.0", "--port", 0, *key)
        assert (done.code, "needs an API key" in done.err) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in run("serve", tiled.bundle, "--port", taken.getsockname()[1]).err


def test_the_command_binds_loopback_and_answers_what_it_has_begun_before_it_stops(tiled):
    command = [sys.executable, "-m", "visionbridge", "serve", tiled.bundle, "--port", "0", "--backend", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = next(line for line in process.stderr if "Serving on http://127.0.0.1:" in line).split()[-1]

        def body():
            yield FILES[0][:100]
            wait_until(lambda: metric(server, "queue") == 1)
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            yield FILES[0][100:]

        with httpx.Client(base_url=url) as server:
            assert server.post("/v1/encode", content=body()).status_code == 200
        assert process.wait(30) == 0
