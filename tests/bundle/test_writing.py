import errno
import subprocess
import sys

import pytest
from support import contents

from visionbridge import VisionBridgeError
from visionbridge.bundle import writing
from visionbridge.bundle.writing import replacing, staging


def write(out, force=True):
    with staging(out, force) as folder:
        (folder / "new").write_text("new")


def test_a_bundle_is_replaced_only_by_force(bundle):
    before = contents(bundle)
    with pytest.raises(VisionBridgeError, match="--force"):
        write(bundle, force=False)
    assert contents(bundle) == before


@pytest.mark.parametrize("atomic", [True, False])
def test_force_replaces_the_bundle_and_keeps_the_users_own_files(bundle, atomic, monkeypatch):
    if not atomic:
        monkeypatch.setattr(writing, "_RENAME_EXCHANGE", -1)
    (bundle / "notes").mkdir()
    (bundle / "notes" / "mine.txt").write_text("mine")
    write(bundle)
    assert contents(bundle) == {"new": b"new", "notes/mine.txt": b"mine"}
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("name", ["photo.jpg", "bundle.json"])
def test_what_is_not_a_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"format": "webpack", "format_version": 1}')
    for out in tmp_path, tmp_path / name:
        with pytest.raises(VisionBridgeError, match="not a bundle"):
            write(out)
    assert list(contents(tmp_path)) == [name]


def test_an_empty_folder_is_filled(tmp_path):
    write(tmp_path, force=False)
    assert contents(tmp_path) == {"new": b"new"}


def test_a_full_disk_is_named_and_loses_nothing(bundle):
    before = contents(bundle.parent)
    for block in staging(bundle, True), replacing(bundle / "bundle.json"):
        with pytest.raises(VisionBridgeError, match="No space left"), block:
            raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(bundle.parent) == before


def test_a_killed_export_leaves_the_old_bundle_and_the_next_clears_up(bundle):
    before = contents(bundle)
    program = (
        "import os, sys; from visionbridge.bundle.writing import staging\n"
        "with staging(sys.argv[1], True) as folder: (folder / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, bundle]).returncode == -9
    assert contents(bundle) == before
    assert len(list(bundle.parent.iterdir())) == 2
    write(bundle)
    assert list(bundle.parent.iterdir()) == [bundle]


def test_of_two_exports_to_one_path_the_second_to_finish_is_refused(tmp_path):
    with pytest.raises(VisionBridgeError, match="exists"), staging(tmp_path / "out", False) as slow:
        write(tmp_path / "out")
        (slow / "still here").touch()
    assert contents(tmp_path) == {"out/new": b"new"}
