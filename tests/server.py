"""A real server, on this machine's loopback."""

import threading
from contextlib import contextmanager

import httpx
import uvicorn

from visionbridge.serving import http
from visionbridge.serving.service import Limits


@contextmanager
def serving(encoder, api_key=None, **limits):
    with http.bind("127.0.0.1", 0, False) as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(http.create_app(encoder, Limits(**limits), api_key), log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
