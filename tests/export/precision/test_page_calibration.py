"""Calibration on the pages of PDFs and TIFFs."""

from pathlib import Path

import pytest
from documents import locked, scanned, tiff
from support import pictures

from visionbridge import Bridge, VisionBridgeError
from visionbridge.export import CalibrationFiles
from visionbridge.export.precision.sampling import sample_items
from visionbridge.runtime.media.pages import Page

PAGES = pictures(*[(80 + 2 * index, 160 - 2 * index) for index in range(40)])


@pytest.fixture
def drawn(monkeypatch):
    pages, draw = [], Page.draw
    monkeypatch.setattr(Page, "draw", lambda page: pages.append(page) or draw(page))
    return pages


def test_a_long_document_is_sampled_throughout_and_crowds_out_no_other(tiled, tmp_path, drawn):
    (tmp_path / "long.PDF").write_bytes(scanned(PAGES[:36]))
    (tmp_path / "short.tif").write_bytes(tiff(*PAGES[36:39]))
    PAGES[39].save(tmp_path / "photo.png")
    sample = sample_items(tmp_path, Bridge(tiled.bundle).manifest.geometry)
    long, short = ({page.number for page in drawn if page.document.is_pdf == kind} for kind in (True, False))
    assert (len(long), short, len(sample.held_out_files)) == (28, {1, 2, 3}, 8) and max(long) > 28


def test_a_range_of_one_document(tiled, tmp_path, drawn):
    (path := tmp_path / "a.pdf").write_bytes(scanned(PAGES))
    geometry = Bridge(tiled.bundle).manifest.geometry
    sample_items(CalibrationFiles(path, "11-20", dpi=72), geometry)
    assert sorted((page.number, page.dpi) for page in drawn) == [(number, 72) for number in range(11, 21)]
    with pytest.raises(VisionBridgeError, match=r"at least 8 .*a.pdf has 3 such among 3"):
        sample_items(CalibrationFiles(path, "1-3"), geometry)


def test_export_calibrates_on_a_pdf_and_asks_about_the_pages_that_it_set_aside(run, tiled, drawn):
    Path("a.pdf").write_bytes(scanned(PAGES))
    options = "--precision", "int8", "--calibration", "a.pdf", "--pages", "3-10", "--answers", "--no-engine"
    done = run("export", tiled.checkpoint, "--out", "b", *options)
    assert done.code == 0, done.err
    assert {page.number for page in drawn[:8]} == set(range(3, 11)) and len({page.number for page in drawn[8:]}) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--calibration a.pdf --pages 3", "which has 2 pages"),
        ("--calibration locked.pdf", "it is locked"),
        ("--calibration photo.png --pages 1", "there is none among the files"),
        ("--pages 1", "are for the documents in --calibration"),
    ],
)
def test_a_bad_document_is_refused_before_the_model_is_looked_for(run, arguments, cause):
    Path("a.pdf").write_bytes(scanned(PAGES[:2]))
    Path("locked.pdf").write_bytes(locked(b"secret"))
    done = run("export", "./absent", "--out", "b", "--precision", "int8", *arguments.split())
    assert done.code == 2 and cause in done.err
