"""Documents through each way in: every page is taken, or the file is refused."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from documents import locked, page, pdf, scanned, thumbnail, tiff
from PIL import Image
from server import serving
from support import pictures

from visionbridge import Encoder, VisionBridgeError, environment
from visionbridge.runtime import load_features, load_pages
from visionbridge.runtime.prompting.messages import one_turn

PAGES = pictures((64, 48), (48, 64), (80, 40))
FILES = {"a.PDF": scanned(PAGES), "b.TIFF": tiff(*PAGES[::-1])}


@pytest.fixture
def folder(run):
    Path("in").mkdir()
    for name, file in FILES.items():
        Path("in", name).write_bytes(file)
    PAGES[0].save("in/c.png")
    return Path("in")


@pytest.fixture
def encode(run, tiled):
    return lambda *arguments: run("encode", tiled.bundle, *arguments, "--out", "out", "--backend", "cpu")


def assert_holds(bundle, expected):
    saved, encoder = load_features("out"), Encoder.load(bundle, "cpu")
    assert list(saved) == list(expected)
    for name, image in expected.items():
        np.testing.assert_allclose(saved[name].embeddings, encoder.encode(image)[0].embeddings, atol=1e-5)


def test_encode_takes_every_page_in_a_folder(encode, folder, tiled):
    assert "for 7 images" in encode(folder).out
    names = [f"in/a.PDF#page={number}" for number in (1, 2, 3)] + ["in/b.TIFF", "in/b.TIFF#page=2", "in/b.TIFF#page=3"]
    assert_holds(tiled.bundle, dict(zip([*names, "in/c.png"], [*PAGES, *PAGES[::-1], PAGES[0]], strict=True)))


def test_encode_takes_a_range_and_a_resolution(encode, folder, tiled):
    assert encode("in/a.PDF", "in/c.png", "--pages", "3,1", "--dpi", 50).code == 0
    third, first = load_pages("in/a.PDF", [3, 1], dpi=50)
    assert_holds(tiled.bundle, {"in/a.PDF#page=3": third, "in/a.PDF#page=1": first, "in/c.png": PAGES[0]})


def test_skipped_documents_and_pages_are_named(encode, folder):
    Path("in/locked.pdf").write_bytes(locked(b"secret"))
    Path("in/b.TIFF").write_bytes(FILES["b.TIFF"][:-500])
    assert "locked.pdf: it is locked" in (done := encode(folder)).err and done.code == 2 and not Path("out").exists()
    done = encode(folder, "--skip-unreadable")
    assert "Skipped. Cannot read in/locked.pdf" in done.err and "Skipped. Cannot read page 3 of in/b.TIFF" in done.err
    assert "for 6 images" in done.out and len(load_features("out")) == 6
    assert "No image could be read" in encode("in/locked.pdf", "--skip-unreadable").err


def test_a_page_does_not_take_a_files_name(encode, folder):
    PAGES[0].save("in/a.PDF#page=2", "PNG")
    assert "has the same name as page 2 of in/a.PDF" in encode("in/a.PDF", "in/a.PDF#page=2").err


def test_without_the_extra_a_folders_pdfs_are_passed_over_aloud(encode, folder, monkeypatch):
    find = environment.find_spec
    monkeypatch.setattr(environment, "find_spec", lambda name: None if name == "pypdfium2" else find(name))
    assert "Passed over 1 PDF in in" in (done := encode(folder)).err and "for 4 images" in done.out
    assert "visionbridge[pdf]" in (done := encode("in/a.PDF")).err and done.code == 2


@pytest.mark.parametrize("command", ["encode --out out --skip-unreadable", "chat --prompt Why?", "verify --images"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in/a.PDF --pages 2-4", "a.PDF, which has 3 pages"),
        ("in/a.PDF --pages 0", "pages must be"),
        ("in/a.PDF --dpi 0", "dpi must be"),
        ("photo.png --pages 1", "there is none among the files"),
    ],
)
def test_a_bad_choice_stops_a_command(run, folder, tiled, command, arguments, cause):
    name, *options = command.split()
    done = run(name, tiled.bundle, *options, *arguments.split())
    assert done.code == 2 and cause in done.err


def test_chat_shows_the_model_each_chosen_page(run, folder, tiled, monkeypatch):
    shown = []
    monkeypatch.setattr("visionbridge.integrations.generation.greedy_text", lambda *given, **_: shown.extend(given[3]))
    files = "in/a.PDF", "in/c.png", "in/b.TIFF"
    assert run("chat", tiled.bundle, *files, "--pages", "2-", "--prompt", "Why?", "--backend", "cpu").code == 0
    expected = Encoder.load(tiled.bundle, "cpu").encode([PAGES[index] for index in (1, 2, 0, 1, 0)])
    for ours, theirs in zip(shown, expected, strict=True):
        np.testing.assert_allclose(ours.embeddings, theirs.embeddings, atol=1e-5)


def test_chat_refuses_more_pages_than_fit_before_it_encodes_any(run, tiled, monkeypatch):
    Path("long.pdf").write_bytes(pdf(*[page()] * 5000))
    monkeypatch.delattr(Encoder, "encode_messages")
    done = run("chat", tiled.bundle, "long.pdf", "--prompt", "Why?", "--backend", "cpu")
    assert done.code == 2 and "The 5000 pages have" in done.err and "--pages" in done.err


def test_verify_compares_each_chosen_page(run, folder, tiled):
    done = run("verify", tiled.bundle, "--images", folder, "--pages", "2-3", "--backend", "cpu", "--json")
    names = [image["name"] for image in json.loads(done.out)["variants"][0]["images"]]
    assert done.code == 0
    assert names == [f"in/{name}#page={number}" for name in FILES for number in (2, 3)] + ["in/c.png"]


@pytest.mark.parametrize(("name", "cause"), [("a.PDF", "it is a PDF"), ("b.TIFF", "it is a TIFF of 3 pages")])
def test_where_one_image_is_expected_a_document_is_refused(folder, tiled, name, cause):
    encoder, file, cause = Encoder.load(tiled.bundle, "cpu"), FILES[name], f"{cause}, where one image is expected"
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    for given in folder / name, file, url:
        with pytest.raises(VisionBridgeError, match=f"{cause}.*load_pages"):
            encoder.encode([PAGES[0], given])
        with pytest.raises(VisionBridgeError, match=cause):
            encoder.encode_messages(one_turn("Why?", [given]))
    with serving(encoder) as server:
        reply = server.post("/v1/encode", content=file)
    assert reply.status_code == 400 and cause in reply.text
    assert len(encoder.encode(load_pages(file))) == 3


def test_a_tiff_with_a_thumbnail_is_one_image(tiled):
    files = tiff(PAGES[0], thumbnail(PAGES[0])), tiff(thumbnail(PAGES[0]), PAGES[0])
    expected, *found = Encoder.load(tiled.bundle, "cpu").encode([PAGES[0], *files])
    for image in found:
        np.testing.assert_allclose(image.embeddings, expected.embeddings, atol=1e-5)


# The peak is read from /proc, since `getrusage` would count the memory of the process that started this one.
PEAKS = """
import re, sys
from contextlib import suppress
from visionbridge.cli.app import main
from visionbridge.runtime import load_pages

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

def stream(pages):
    assert sum(1 for _ in load_pages("long", f"1-{pages}")) == pages

def encode(pages):
    sys.argv[1:] = ["encode", bundle, "long", "--pages", f"1-{pages}", "--out", "out", "--backend", "cpu"]
    with suppress(SystemExit):
        main()

bundle = sys.argv[1]
for read in stream, encode:
    read(75)
    before = peak()
    read(300)
    print("grew", peak() - before)
"""


@pytest.mark.parametrize("write", [scanned, lambda images: tiff(*images)], ids=["pdf", "tiff"])
def test_300_pages_stream_in_flat_memory(write, tiled, tmp_path):
    """Keeping the last 225 pages would take 81 MB, and keeping their part of the file 61."""
    (tmp_path / "long").write_bytes(write(Image.new("RGB", (300, 300), (i % 256, i // 256, 0)) for i in range(300)))
    printed = subprocess.check_output([sys.executable, "-c", PEAKS, tiled.bundle], cwd=tmp_path, text=True)
    streaming, encoding = (int(line.split()[1]) for line in printed.splitlines() if line.startswith("grew"))
    assert len(load_features(tmp_path / "out")) == 300
    assert streaming < 10e6 and encoding < 30e6
