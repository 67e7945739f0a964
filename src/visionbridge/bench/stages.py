"""Runs stages of work against a deadline, so that whatever was done by then is kept and the next run goes on from it.

Each stage has a process of its own. So a crash or a hang costs one stage, and the GPU's memory is free for the next.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

import msgspec


class Outcome(msgspec.Struct, omit_defaults=True):
    """What is known of one stage."""

    status: Literal["passed", "failed", "skipped", "unfinished"]
    code: str
    """A digest of the source that it ran on. A stage starts again when that changes."""
    seconds: float = 0
    reason: str | None = None
    """Why it was skipped."""
    results: dict[str, Any] = {}
    failures: dict[str, str] = {}


class SkippedError(Exception):
    """This machine lacks what a stage needs."""


class Steps:
    """A stage's steps. Each is reported at once, and runs even if an earlier one failed."""

    def __init__(self, name: str, outcome: Outcome, report: Callable[[Outcome], None], keeps_figures: bool) -> None:
        self.outcome, self._name, self._report, self._keeps_figures = outcome, name, report, keeps_figures

    def prepare[T](self, step: str, work: Callable[[], T]) -> T | None:
        """Work that later steps need, so it is done on every run. None if it failed."""
        start, value = time.monotonic(), None
        try:
            value = work()
        except SkippedError:
            raise
        except Exception as error:
            traceback.print_exc()
            self.fail(step, f"{type(error).__name__}: {error}")
        print(f"{self._name}: {step} ({time.monotonic() - start:.1f} s)", flush=True)
        return value

    def measure(self, step: str, work: Callable[[], object]) -> None:
        """Work whose result is kept, and which a later run does not repeat."""
        if step not in self.outcome.results and (value := self.prepare(step, work)) is not None:
            self.keep(step, value)

    def keep(self, step: str, value: object) -> None:
        plain = msgspec.to_builtins(value)
        self.outcome.results[step] = plain if self._keeps_figures else "ran"
        self._report(self.outcome)

    def fail(self, step: str, cause: str) -> None:
        print(f"{self._name}: {step} FAILED: {cause[:500]}", flush=True)
        self.outcome.failures[step] = cause
        self._report(self.outcome)


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[[Steps], None]
    """It must pickle."""


@dataclass(frozen=True)
class Run:
    code: str
    seconds: float
    keeps_figures: bool = True
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    """What each stage's process works within. It must pickle."""


def run_stages(stages: Sequence[Stage], run: Run, outcomes: dict[str, Outcome], save: Callable[[], None]) -> list[str]:
    """Bring `outcomes` up to date, and call `save` after each change. Returns the names of the stages that are left.

    A stage that passed or failed on the same code is not run again. One that was cut off after half a run goes last,
    in case it hangs.
    """
    deadline = time.monotonic() + run.seconds
    known = {name: outcome for name, outcome in outcomes.items() if outcome.code == run.code}
    waiting = [one for one in stages if one.name not in known or known[one.name].status in ("skipped", "unfinished")]
    waiting.sort(key=lambda one: one.name in known and known[one.name].seconds > run.seconds / 2)
    for index, stage in enumerate(waiting):
        if time.monotonic() < deadline:
            earlier = known.get(stage.name) or Outcome("unfinished", run.code)
            start = Outcome("unfinished", run.code, results=earlier.results, failures=earlier.failures)
            for outcome in _reports(stage, start, run, deadline):
                outcomes[stage.name] = outcome
                save()
            print(f"{stage.name}: {outcome.status}. {outcome.reason or ''}", flush=True)
            if outcome.status != "unfinished":
                continue
        return [one.name for one in waiting[index:]]
    return []


def _reports(stage: Stage, outcome: Outcome, run: Run, deadline: float) -> Iterator[Outcome]:
    """The stage's outcome after each of its steps, and when it has ended or been stopped."""
    context, start = multiprocessing.get_context("forkserver"), time.monotonic()
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(stage, outcome, run, writer))
    process.start()
    writer.close()
    assert process.pid is not None
    try:
        # With a short wait, since a process that the stage started may hold the pipe open after a crash.
        while outcome.status == "unfinished" and time.monotonic() < deadline:
            has_ended = not process.is_alive()
            if reader.poll(0.2):
                outcome = reader.recv()
                outcome.seconds = round(time.monotonic() - start, 1)
                yield outcome
            elif has_ended:
                raise EOFError
    except EOFError:
        process.join()
        outcome.status, outcome.failures["the stage"] = "failed", f"its process ended with code {process.exitcode}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    outcome.seconds = round(time.monotonic() - start, 1)
    yield outcome


def _work(stage: Stage, outcome: Outcome, run: Run, parent: Connection) -> None:
    os.setpgid(0, 0)  # so that what it starts can be stopped with it
    steps = Steps(stage.name, outcome, parent.send, run.keeps_figures)

    def whole() -> None:
        with run.setting():
            stage.work(steps)

    try:
        steps.prepare("the stage", whole)
        outcome.status = "failed" if outcome.failures else "passed"
    except SkippedError as error:
        outcome.status, outcome.reason = "skipped", str(error)
    parent.send(outcome)
