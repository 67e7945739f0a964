"""Stages for the tests of `bench.stages`. They are here so that a stage's own process can import them."""

import os
import subprocess
import time

from visionbridge.bench.stages import SkippedError


def counting(folder, steps):
    """Notes each step that it really does, and hangs before the last for as long as there is a file named `hang`."""

    def note(name):
        with (folder / "done").open("a") as file:
            file.write(name)
        return 1.5

    steps.measure("a", lambda: note("a"))
    if (folder / "hang").exists():
        (folder / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    steps.measure("b", lambda: note("b"))


def failing(steps):
    steps.measure("first", lambda: 1 / 0)
    steps.measure("second", lambda: 2)


def crashing(steps):
    steps.measure("first", lambda: 1)
    os._exit(9)


def lacking(folder, steps):
    if not (folder / "installed").exists():
        raise SkippedError("It is not installed.")
