"""Fetches a message's image from the web, but only from the hosts that the operator lists."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import cached_property

import httpx

from visionbridge import __version__
from visionbridge.errors import VisionBridgeError, shortened

SECONDS = 20
"""For all of one request's images together."""
MOST_REDIRECTS = 3
# A compressed body could grow far beyond the limit on its size.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"visionbridge/{__version__}"}


class Fetcher:
    """It sends no cookies or credentials, and uses no proxy."""

    def __init__(self, hosts: Sequence[str]) -> None:
        """Each is `name`, which allows only the default ports, or `name:port`."""
        self._allowed = set(map(_host_and_port, hosts))

    async def fetch_all(self, addresses: dict[str, str], reserve: Callable[[int], None]) -> dict[str, bytes]:
        """Files by the same names. `reserve` is told each piece's size, and raises if there is no room for it."""
        urls = {name: self._checked(address, name) for name, address in addresses.items()}
        deadline = asyncio.get_running_loop().time() + SECONDS
        tasks = [asyncio.create_task(self._fetch(url, name, reserve, deadline)) for name, url in urls.items()]
        try:
            return dict(zip(urls, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, url: httpx.URL, name: str, reserve: Callable[[int], None], deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(1 + MOST_REDIRECTS):
                    request = httpx.Request("GET", url, headers=_HEADERS)
                    async with aclosing(await self._transport.handle_async_request(request)) as reply:
                        if not reply.has_redirect_location:
                            return await _body(reply, name, reserve)
                        url = self._checked(str(url.join(reply.headers["location"])), f"A redirect of {name}")
        except TimeoutError as error:
            raise VisionBridgeError(f"Cannot fetch {name}: it took over {SECONDS} seconds.") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # its own words may name an address of our network
            raise VisionBridgeError(f"Cannot fetch {name}: {type(error).__name__}.") from error
        raise VisionBridgeError(f"Cannot fetch {name}: it is redirected over {MOST_REDIRECTS} times.")

    def _checked(self, address: str, name: str) -> httpx.URL:
        try:
            url = httpx.URL(address)
            place = url.host, url.port
        except (httpx.InvalidURL, UnicodeError) as error:
            raise VisionBridgeError(f"{name} is not a valid web address.") from error
        if url.scheme not in ("http", "https") or url.userinfo or place not in self._allowed:
            raise VisionBridgeError(
                f"{name} is on {shortened(url.netloc.decode())}, and this server fetches only from the hosts that its "
                "--media-host lists, with no password. Send the file as a data: URL."
            )
        return url

    @cached_property
    def _transport(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport()


async def _body(reply: httpx.Response, name: str, reserve: Callable[[int], None]) -> bytes:
    if reply.status_code != 200:
        raise VisionBridgeError(f"Cannot fetch {name}: its host answered {reply.status_code}.")
    pieces = []
    async for piece in reply.aiter_raw():
        reserve(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def _host_and_port(host: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"//{host}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or url.userinfo or any(mark in host for mark in "/*?#"):
        raise VisionBridgeError(f"A media host must be a name or an address, with any port, and not {host!r}.")
    return url.host, None if url.port in (80, 443) else url.port
