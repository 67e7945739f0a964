import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import staged
from support import wait_until

from visionbridge.bench.stages import Run, Stage, run_stages


def statuses(outcomes):
    return {name: outcome.status for name, outcome in outcomes.items()}


def test_a_failure_or_a_crash_costs_only_itself_and_a_skipped_stage_is_tried_again(tmp_path):
    works = staged.failing, staged.crashing, partial(staged.lacking, tmp_path), partial(staged.counting, tmp_path)
    stages, outcomes = list(map(Stage, "fcln", works)), {}
    assert run_stages(stages, Run("1", 600), outcomes, lambda: None) == []
    assert statuses(outcomes) == {"f": "failed", "c": "failed", "l": "skipped", "n": "passed"}
    assert (outcomes["f"].results, list(outcomes["f"].failures)) == ({"second": 2}, ["first"])
    assert outcomes["c"].results == {"first": 1} and "code 9" in outcomes["c"].failures["the stage"]
    (tmp_path / "installed").touch()
    run_stages(stages, Run("1", 600), outcomes, lambda: None)
    assert (outcomes["l"].status, (tmp_path / "done").read_text()) == ("passed", "ab")
    run_stages(stages[3:], Run("other code", 600, keeps_figures=False), outcomes, lambda: None)
    assert (outcomes["n"].results, (tmp_path / "done").read_text()) == ({"a": "ran", "b": "ran"}, "abab")


def test_a_stage_is_stopped_at_the_deadline_and_goes_on_from_its_last_step(tmp_path, monkeypatch):
    stages = [Stage("slow", partial(staged.counting, tmp_path)), Stage("next", staged.failing)]
    outcomes, saved, child = {}, [], tmp_path / "child"
    (tmp_path / "hang").touch()
    # Time runs out once the stage hangs, however slow this machine is.
    clock = SimpleNamespace(monotonic=lambda: 1000 * bool(saved and child.exists() and child.read_text()))
    monkeypatch.setattr("visionbridge.bench.stages.time", clock)
    assert run_stages(stages, Run("1", 600), outcomes, lambda: saved.append(copy.deepcopy(outcomes))) == [
        "slow",
        "next",
    ]
    assert (saved[0]["slow"].results, statuses(saved[-1])) == ({"a": 1.5}, {"slow": "unfinished"})
    command = Path("/proc", child.read_text(), "cmdline")
    wait_until(lambda: not command.exists() or not command.read_bytes())

    (tmp_path / "hang").unlink()
    saved.clear()
    monkeypatch.undo()
    assert run_stages(stages, Run("1", 600), outcomes, lambda: saved.append(statuses(outcomes))) == []
    assert saved[0] == {"slow": "unfinished", "next": "unfinished"}  # what may hang goes last
    assert (outcomes["slow"].results, (tmp_path / "done").read_text()) == ({"a": 1.5, "b": 1.5}, "ab")
