"""The service at its default settings and under a 4 GB cap, among 64 clients that misbehave. It takes two minutes."""

import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from server import connect, request_of
from support import encoded, pictures, wait_until

from visionbridge import Encoder
from visionbridge.bench.random_models import qwen
from visionbridge.export import export_model
from visionbridge.runtime import load_features

pytestmark = pytest.mark.real
SECONDS, CAP = 75, 4 * 10**9
# Qwen2.5-VL-7B's geometry and width, on a small encoder.
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 14}
VISION |= {"out_hidden_size": 3584, "fullatt_block_indexes": [1]}


def flat(width, height, level):
    return encoded(Image.new("RGB", (width, height), (level, 9, 9)))


def misbehave(port, index, stop):
    """Returns the statuses that it got."""
    kind, statuses = index % 8, Counter()
    if kind < 2:
        data = request_of(*[flat(4000, 3000, index)] * (4, 64)[kind])
    elif kind < 6:
        data = request_of(flat(*((4000, 3000), (1600, 1200))[index // 8 % 2], index))
    else:
        data = request_of(flat(64, 64, index) + bytes(60 * 2**20))
    while not stop.is_set():
        with suppress(OSError), connect(port, b"") as client:
            client.settimeout(1)
            for start in range(0, len(data) - (kind == 6), 2**20):  # one kind never sends its last byte
                client.sendall(data[start : min(start + 2**20, len(data) - (kind == 6))])
            if kind == 2:  # it leaves
                stop.wait(1)
                continue
            while not stop.is_set():
                with suppress(TimeoutError):
                    statuses[status := client.recv(12, socket.MSG_WAITALL)[-3:].decode()] += 1
                    break
            else:
                break
            while kind == 0 and status == "200" and client.recv(2**20):  # the others read no more
                pass
            stop.wait(SECONDS if status == "200" and kind else 0)
        stop.wait(1)
    return statuses


def test_the_service_survives_and_answers_an_honest_client_throughout(tmp_path):
    model, processor = qwen("Qwen2_5_VL", VISION, 3584, (4, 16384))
    bundle = export_model(model, tmp_path / "b", processor, precision=(), engine=False).folder
    photos = [encoded(image, "JPEG") for image in pictures(*[(640, 480)] * 8)]
    expected = Encoder.load(bundle, "cpu").encode(photos)
    serve = [sys.executable, "-m", "visionbridge", "serve", bundle, "--port", "0", "--backend", "cpu"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(["prlimit", f"--data={CAP}", *serve], stderr=log) as server,
    ):
        stop, waits = threading.Event(), []
        try:
            wait_until(lambda: "Serving on" in (tmp_path / "log").read_text())
            port = int((tmp_path / "log").read_text().rpartition(":")[2])
            with ThreadPoolExecutor(64) as pool, httpx.Client(timeout=30) as honest:
                try:
                    crowd, end = (
                        [pool.submit(misbehave, port, index, stop) for index in range(64)],
                        time.monotonic() + SECONDS,
                    )
                    while (start := time.monotonic()) < end:
                        # With a trailer of its own, so that it is not in the cache.
                        file = photos[len(waits) % 8] + b"%d" % len(waits)
                        reply = honest.post(f"http://127.0.0.1:{port}/v1/encode", content=file).raise_for_status()
                        found = load_features(reply.content)["0"].embeddings
                        np.testing.assert_allclose(found, expected[len(waits) % 8].embeddings, atol=1e-4)
                        waits.append(time.monotonic() - start)
                        time.sleep(0.2)
                    peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
                    server.send_signal(signal.SIGTERM)
                    assert server.wait(30) == 0
                    stopping = time.monotonic() - start
                finally:
                    stop.set()
        finally:
            server.kill()
    statuses = sum((client.result() for client in crowd), Counter())
    print(f"Peak {peak / 1e9:.2f} GB. Stopped in {stopping:.0f} s. The crowd got {dict(statuses)}.")
    print(f"{len(waits)} honest replies, median {np.median(waits):.2f} s, slowest {max(waits):.2f} s.")
    assert peak < CAP and {"200", "413", "429"} <= set(statuses)
    assert "alloc" not in (tmp_path / "log").read_text().lower() and "MemoryError" not in (tmp_path / "log").read_text()
