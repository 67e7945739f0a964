"""The service's one budget for memory. It is used only from the event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

_LARGEST_MARGIN = 1 / 8


class Budget:
    """A request must leave as much free as it takes, up to an eighth of the whole. So large ones cannot shut small ones
    out, however many there are."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._margin = int(size * _LARGEST_MARGIN)
        self._waiting: dict[asyncio.Future[None], tuple[Share, int]] = {}

    @property
    def largest(self) -> int:
        """The most that one request can ever hold."""
        return self.size - self._margin

    @contextmanager
    def share(self) -> Iterator["Share"]:
        """One request's, which is given back with the block."""
        share = Share(self)
        try:
            yield share
        finally:
            share.resize(0)

    def fits(self, held: int, wanted: int) -> bool:
        return wanted <= held or self.used - held + wanted + min(wanted, self._margin) <= self.size

    def wait(self, share: "Share", wanted: int) -> "asyncio.Future[None]":
        """Done once the share has this size. Earlier waiters come first if they fit. Cancelling it gives up."""
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = share, wanted
        granted.add_done_callback(self._waiting.pop)
        return granted

    def wake(self) -> None:
        for granted, (share, wanted) in list(self._waiting.items()):
            if not granted.done() and share.resize(wanted):
                granted.set_result(None)


class Share:
    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def resize(self, size: int) -> bool:
        """False, with nothing changed, if there is no room now."""
        if not self._budget.fits(self.size, size):
            return False
        freed, self.size = self.size - size, size
        self._budget.used -= freed
        if freed > 0:
            self._budget.wake()
        return True
