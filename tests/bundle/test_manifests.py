import json
from typing import get_args

import pytest
from manifest_cases import CASES, FOLDER, misjudged, write_cases

from visionbridge import VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.geometry import Geometry


def refusal(folder):
    try:
        Bundle.open(folder)
    except VisionBridgeError as error:
        return str(error)
    return None


def test_the_shared_manifests_are_accepted_or_refused(tmp_path):
    written = write_cases(tmp_path)
    assert misjudged(written, [refusal(folder) for _, folder in written]) == []


@pytest.mark.parametrize("rule", [rule.__struct_config__.tag for rule in get_args(Geometry)])
def test_every_rule_has_shared_cases(rule):
    """So a rule that only Python has fails the C++ test."""
    for verdict in "good", "bad":
        assert rule in {case["base"] for case in CASES[verdict]}


def test_a_manifest_that_is_nested_without_end_is_refused(tmp_path):
    (tmp_path / "bundle.json").write_text('{"source": ' + "[" * 100_000)
    assert "damaged" in refusal(tmp_path)


def test_a_projector_alone_needs_no_geometry(tmp_path):
    manifest = json.loads((FOLDER / "released/format-3/bundle.json").read_text())
    features = {"name": "features", "dtype": "float32", "shape": ["batch", "tokens", 24]}
    manifest |= {
        "geometry": None,
        "inputs": [features],
        "output": manifest["output"] | {"shape": ["batch", "rows", 16]},
    }
    (tmp_path / "bundle.json").write_text(json.dumps(manifest))
    assert refusal(tmp_path) is None
