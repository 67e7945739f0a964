"""Progress bars for long work. The library is silent unless the caller turns them on with `showing()`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("visionbridge")
_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def showing() -> Iterator[None]:
    """Draw the tasks started in this block on stderr: as bars on a terminal, and a line each in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    display = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar for the length of the block. It yields a function that advances the bar by a number of steps."""
    display = _display.get()
    if display is None or display.disable:
        if display is not None:
            log.info("%s", description)
        yield lambda steps: None
        return
    if not display.tasks:
        display.start()
    bar = display.add_task(description, total=total)
    try:
        yield lambda steps: display.advance(bar, steps)
    finally:
        display.remove_task(bar)
        if not display.tasks:
            display.stop()


def track[T](items: Sequence[T], description: str) -> Iterator[T]:
    with task(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
