from manifest_cases import misjudged, write_cases
from native import BAD_BUNDLE, INVALID_ARGUMENT, NEWER_FORMAT


def test_the_shared_manifests_are_accepted_or_refused(drive, tmp_path):
    """The backend's name is looked up once the manifest has been accepted, and before any other file is read."""
    written = write_cases(tmp_path)
    answers = drive(*({"bundle": folder, "backend": "none"} for _, folder in written))
    assert {answer["status"] for answer in answers} == {INVALID_ARGUMENT, BAD_BUNDLE, NEWER_FORMAT}
    refusals = [None if "Unknown backend 'none'" in answer["message"] else answer["message"] for answer in answers]
    assert misjudged(written, refusals) == []
