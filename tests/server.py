"""A real server, on this machine's loopback."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from visionbridge.serving import http
from visionbridge.serving.service import Limits


@contextmanager
def serving(encoder, api_key=None, chat=None, **limits):
    with hosting(http.create_app(encoder, Limits(**limits), api_key, chat)) as client:
        yield client


@contextmanager
def hosting(app):
    with http.bind("127.0.0.1", 0, False) as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"visionbridge_{name} ")), 0)


def request_of(*files):
    built = httpx.Request("POST", "http://a/v1/encode", files=[("images", file) for file in files])
    head = "".join(f"{name}: {value}\r\n" for name, value in built.headers.items())
    return f"POST /v1/encode HTTP/1.1\r\n{head}\r\n".encode() + built.read()


def connect(port, data):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", port))
    client.sendall(data)
    return client
