"""Copies of a bundle's files, so that what is loaded does not depend on the folder. It is the copy that is checked."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from visionbridge.bundle.folder import Bundle, describe_file
from visionbridge.errors import VisionBridgeError


def read_checked(bundle: Bundle, name: str) -> bytes:
    try:
        data = bundle.path(name).read_bytes()
    except OSError as error:
        raise VisionBridgeError(f"Cannot read {name} in the bundle {bundle.folder}: {error.strerror}.") from error
    _compare(bundle, name, hashlib.sha256(data).hexdigest())
    return data


@contextmanager
def temporary_copy(bundle: Bundle, name: str) -> Iterator[Path | None]:
    """Yield a copy of a large file, for a library that memory-maps it, or None if there is nowhere to put one.

    The checksum is compared while the block loads it, and a mismatch is raised in place of the block's own error. The
    copy is deleted when the block ends, and its disk space is freed once nothing maps it.
    """
    source = bundle.path(name)
    with ExitStack() as stack:
        try:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(None, "visionbridge-", None, True)), name)
            shutil.copyfile(source, copy)
        except OSError:
            stack.close()
            copy = None
        if copy is not None:
            check = stack.enter_context(ThreadPoolExecutor(1)).submit(describe_file, copy)
            stack.callback(lambda: _compare(bundle, name, check.result().sha256))
        yield copy


def _compare(bundle: Bundle, name: str, sha256: str) -> None:
    if sha256 != bundle.manifest.files[name].sha256:
        bundle.checked(name)
        raise VisionBridgeError(f"The bundle {bundle.folder} changed while {name} was being read. Load it again.")
