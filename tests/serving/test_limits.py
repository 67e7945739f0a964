"""No client can fill the service, or keep it from others."""

import asyncio
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image
from server import connect, metric, request_of, serving
from support import encoded, pictures, wait_until

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime import load_features
from visionbridge.serving import http, replies, service
from visionbridge.serving.budget import Budget
from visionbridge.serving.service import Limits, Service

FILES = [encoded(image) for image in pictures(*[(96, 96 - index) for index in range(8)])]
FLAT = encoded(Image.new("L", (2000, 1500)))  # 24 MB to decode


@pytest.fixture
def stepped(tiled):
    """An encoder each of whose calls waits for a permit, and the files in each call that has begun."""
    encoder, permits, calls = Encoder.load(tiled.bundle, "cpu", cache_bytes=0), threading.Semaphore(0), []
    run = encoder.run

    def held(jobs):
        calls.append([job.source.content for job in jobs])
        assert permits.acquire(timeout=60)
        return run(jobs)

    encoder.run = held
    return encoder, permits, calls


def test_what_can_never_fit_gets_413_before_anything_is_decoded(stepped, exported):
    with serving(stepped[0], max_memory=20 * 2**20) as server:
        reply = server.post("/v1/encode", content=FLAT)
        assert (reply.status_code, stepped[2]) == (413, []) and "one may have 17" in reply.json()["detail"]
        assert metric(server, "reserved_bytes") == 0
    with serving(Encoder.load(exported("qwen3-vl").bundle, "cpu"), max_memory=2**21) as server:
        many = [
            ("images", encoded(Image.new("L", (96, 96))))
        ] * 64  # which fit one by one, but whose embeddings do not fit together
        assert server.post("/v1/encode", files=many).status_code == 413
        assert server.post("/v1/encode?max_tokens=9", files=many).status_code == 200


def test_large_requests_wait_for_memory_and_leave_room_for_a_small_one(stepped, monkeypatch):
    encoder, permits, calls = stepped
    with serving(encoder, max_memory=40 * 2**20) as server, ThreadPoolExecutor(4) as pool:
        large = [pool.submit(server.post, "/v1/encode", content=FLAT) for _ in range(3)]
        wait_until(lambda: metric(server, "queue") == 3 and calls)
        small = pool.submit(server.post, "/v1/encode", content=FILES[0])
        wait_until(lambda: len(calls) == 2)
        assert calls == [[FLAT], FILES[:1]] and metric(server, "reserved_bytes") < 30 * 2**20
        monkeypatch.setattr(service, "_WAITING_SECONDS", 0.1)
        assert server.post("/v1/encode", content=FLAT).status_code == 429
        permits.release(4)
        assert [reply.result().status_code for reply in (*large, small)] == [200] * 4
        wait_until(lambda: metric(server, "reserved_bytes") == 0)


def test_no_number_of_equal_requests_shuts_out_one_of_half_their_size():
    for size in 2, 10, 120, 300, 875:
        budget = Budget(1000)
        while budget.fits(0, size):
            budget.used += size
        assert budget.used and budget.fits(0, min(size, 125) // 2)


def test_a_small_request_goes_between_the_parts_of_large_ones_and_those_that_left_stop(stepped):
    encoder, permits, calls = stepped
    with serving(encoder, batch_tokens=40) as server, ThreadPoolExecutor(1) as pool:
        large = [connect(server.base_url.port, request_of(*FILES[:6])) for _ in range(2)]
        wait_until(lambda: len(calls) == 2)
        small = pool.submit(server.post, "/v1/encode", content=FILES[7])
        wait_until(lambda: metric(server, "queue") == 3)
        for client in large:
            client.close()
        permits.release(20)
        assert small.result().status_code == 200
        wait_until(lambda: metric(server, "queue") == 0)
    assert FILES[7:] in calls[:4] and len(calls) <= 5


def test_oversized_images_take_only_one_worker(stepped):
    encoder, permits, calls = stepped
    small = encoded(*pictures((96, 20)))
    with serving(encoder, batch_tokens=20) as server, ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(server.post, "/v1/encode", content=file) for file in FILES[:3]]
        wait_until(lambda: metric(server, "queue") == 3 and calls)
        replies.append(pool.submit(server.post, "/v1/encode", content=small))
        wait_until(lambda: len(calls) == 2)
        assert calls[1] == [small]
        permits.release(4)
        assert {reply.result().status_code for reply in replies} == {200}


@pytest.fixture
def wide(exported):
    """An encoder whose replies to 64 images are larger than a socket's buffers."""
    encoder = Encoder.load(exported("qwen3-vl").bundle, "cpu")
    run = encoder.run
    encoder.run = lambda jobs, _=False: [replace(one, embeddings=np.tile(one.embeddings, 8)) for one in run(jobs)]
    return encoder


def test_a_large_reply_arrives_whole(wide):
    with serving(wide) as server:
        reply = server.post("/v1/encode", files=[("images", file) for file in FILES * 2])
    assert len(reply.content) > 2 * 2**20
    for found, expected in zip(load_features(reply.content).values(), wide.encode(FILES * 2), strict=True):
        np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.parametrize("module", [replies, http], ids=["by the service", "by the kernel"])
def test_a_client_that_stops_reading_is_dropped(wide, monkeypatch, module):
    monkeypatch.setattr(replies, "SEND_SECONDS", 600)
    monkeypatch.setattr(http, "SEND_SECONDS", 3)
    monkeypatch.setattr(module, "SEND_SECONDS", 1)
    with serving(wide) as server, connect(server.base_url.port, request_of(*FILES * 8)) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert metric(server, "reserved_bytes") > 0
        wait_until(lambda: metric(server, "reserved_bytes") == metric(server, "queue") == 0)


def test_slow_bodies_give_up_their_places_when_the_queue_is_full(tiled, monkeypatch):
    monkeypatch.setattr(service, "_SLOW_BODY_SECONDS", 0)
    with serving(Encoder.load(tiled.bundle, "cpu"), max_queue=2) as server:
        slow = []
        for count in 1, 2:
            slow.append(connect(server.base_url.port, request_of(FILES[0])[:-50]))
            wait_until(lambda count=count: metric(server, "queue") == count)
        assert server.post("/v1/encode", content=FILES[0]).status_code == 200
        assert slow[0].recv(12) == b"HTTP/1.1 408"
        for client in slow:
            client.close()


def test_sigterm_stops_a_service_whose_tower_is_busy(tiled):
    program = """
import sys, time
from visionbridge import Encoder
from visionbridge.cli.app import main
from visionbridge.serving import http
http._GRACE_SECONDS = http._LAST_CALL_SECONDS = 1
Encoder.run = lambda *_: print("Busy", file=sys.stderr) or time.sleep(600)
main()
"""
    command = [sys.executable, "-c", program, "serve", tiled.bundle, "--port", "0", "--backend", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        port = int(next(line for line in process.stderr if "Serving on" in line).rpartition(":")[2])
        with connect(port, request_of(FILES[0])) as client:
            assert process.stderr.readline() == "Busy\n"
            process.send_signal(signal.SIGTERM)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert client.recv(12) == b"HTTP/1.1 503"
    assert process.returncode == 0


def test_no_reply_names_a_path_or_repeats_much_of_the_request(tiled, tmp_path):
    encoder = Encoder.load(shutil.copytree(tiled.bundle, tmp_path / "it's private"), "cpu")

    def refuse(jobs):
        raise VisionBridgeError(f"Run: visionbridge build {encoder.bundle.quoted}, or look in {encoder.bundle.folder}.")

    encoder.run = refuse
    with serving(encoder) as server:
        detail = server.post("/v1/encode", content=FILES[0]).json()["detail"]
        assert detail == "Run: visionbridge build BUNDLE, or look in BUNDLE."
        reply = server.post("/v1/encode", files=[("images", FILES[0])], data={"reduction": "x" * 99_000})
        assert reply.status_code == 400 and len(reply.content) < 200


@pytest.mark.parametrize(
    ("address", "status"),
    [("127.0.0.1", 200), ("::1", 200), ("::ffff:127.0.0.1", 200), ("192.0.2.7", 403), ("unknown", 403)],
)
def test_a_deployment_with_no_key_answers_only_loopback(tiled, address, status):
    """The address is only what the request's scope says. tests/peers runs Ray itself."""
    guarded = Service(Encoder.load(tiled.bundle, "cpu"), Limits(), None, loopback_only=True)

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(http.App(guarded), client=(address, 1))) as client:
            return await client.post("http://service/v1/encode", content=FILES[0])

    assert asyncio.run(ask()).status_code == status
    guarded.batcher.close(60)
