"""Writes out bundle/manifests.json: the good and bad manifests that both runtimes must judge alike.

A base is a released manifest with some values `set`. A case `set`s or `remove`s more, by paths such as
`geometry/tile/0`. The message that refuses a bad case must hold its `cause`.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("bundle")
CASES = json.loads((FOLDER / "manifests.json").read_text())


def _place(manifest, path):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
    for key in parents:
        manifest = manifest[key]
    return manifest, last


def _patched(text, patch):
    manifest = json.loads(text)
    for path, value in patch.get("set", {}).items():
        parent, key = _place(manifest, path)
        parent[key] = value
    for path in patch.get("remove", ()):
        parent, key = _place(manifest, path)
        del parent[key]
    return json.dumps(manifest)


def write_cases(folder):
    """Each case, with a folder that holds its manifest and no other file."""
    written = []
    for index, case in enumerate(CASES["good"] + CASES["bad"]):
        base = CASES["bases"][case["base"]]
        released = (FOLDER / f"released/format-{base['format']}/bundle.json").read_text()
        (bundle := folder / str(index)).mkdir()
        (bundle / "bundle.json").write_text(_patched(_patched(released, base), case))
        written.append((case, bundle))
    return written


def misjudged(written, refusals):
    """The cases that were judged wrongly. `refusals` has each one's message, or None if it was accepted."""
    wrong = []
    for (case, bundle), message in zip(written, refusals, strict=True):
        cause = case.get("cause")
        right = message is None if cause is None else cause in (message or "").replace(str(bundle), "")
        if not right:
            wrong.append(f"{json.dumps(case)}: {message or 'accepted'}")
    return wrong
