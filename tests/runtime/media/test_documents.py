"""PDFs and TIFFs as people save them, through `load_pages`."""

import base64
import io
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2.raw as pdfium
import pytest
from documents import FONT, locked, page, pdf, scanned, stream, thumbnail, tiff
from PIL import Image
from support import encoded, pictures

from visionbridge import VisionBridgeError, environment
from visionbridge.runtime import load_image, load_pages

PAGES = pictures((64, 48), (48, 64), (80, 40), (40, 40), (56, 72))
BOTH = pytest.mark.parametrize("file", [scanned(PAGES), tiff(*PAGES)], ids=["pdf", "tiff"])
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
RED_TOP_LEFT = "1 0 0 rg 0 36 72 36 re f"


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.mode == "RGB"
        np.testing.assert_array_equal(ours, theirs.convert("RGB"))


def corners(image):
    """Top left, top right, bottom left and bottom right."""
    return [image.getpixel((x, y)) for y in (2, image.height - 3) for x in (2, image.width - 3)]


@BOTH
def test_every_page_in_order_from_each_kind_of_source(file, tmp_path):
    (path := tmp_path / "Bericht für 2027.dat").write_bytes(file)
    url = f"data:application/pdf;base64,{base64.b64encode(file).decode()}"
    for source in path, str(path), file, bytearray(file), io.BytesIO(file), url:
        assert_same(found := list(load_pages(source)), PAGES)
        assert [image.info["page"] for image in found] == [1, 2, 3, 4, 5]


@BOTH
@pytest.mark.parametrize(
    ("pages", "numbers"),
    [(2, [2]), ("2", [2]), ("1-2,4-", [1, 2, 4, 5]), (" 5, 2 - 3,3", [5, 2, 3]), (range(2, 4), [2, 3])],
)
def test_a_range_of_pages(file, pages, numbers):
    assert_same(found := list(load_pages(file, pages)), [PAGES[number - 1] for number in numbers])
    assert [image.info["page"] for image in found] == numbers


@pytest.mark.parametrize("pages", [0, -1, "0-2", "3-1", "-2", "", "1,,2", "1:3", "last", [], [1.5], True, range(3)])
def test_a_bad_range_is_refused_before_the_file_is_read(pages):
    with pytest.raises(VisionBridgeError, match="pages must be numbers from 1"):
        load_pages("absent.pdf", pages)


@BOTH
@pytest.mark.parametrize("pages", [6, "4-6", "6-", "1-999999999", range(1, 10**15)])
def test_a_page_that_does_not_exist_is_refused_by_the_call(file, pages):
    with pytest.raises(VisionBridgeError, match=r"^There is no page \d+ in the document, which has 5 pages"):
        load_pages(file, pages)


@pytest.mark.parametrize("dpi", [0, -72, float("nan"), 1e9, "300", True])
def test_a_bad_resolution(dpi):
    with pytest.raises(VisionBridgeError, match="dpi must be a number"):
        load_pages(pdf(page()), dpi=dpi)


@pytest.mark.parametrize(("dpi", "size"), [(None, (1224, 1584)), (72, (612, 792)), (150, (1275, 1650))])
def test_a_letter_page_at_the_stated_resolution(dpi, size):
    (image,) = load_pages(pdf(page(box="0 0 612 792")), dpi=dpi)
    assert (image.size, image.info["dpi"]) == (size, (dpi or 144,) * 2)


@pytest.mark.parametrize(("angle", "corner"), [(0, 0), (90, 1), (180, 3), (270, 2), (-90, 2)])
def test_a_rotated_page_is_upright(angle, corner):
    (image,) = load_pages(pdf(page(RED_TOP_LEFT, f"/Rotate {angle}")))
    assert image.size == ((144, 288) if angle % 180 else (288, 144))
    assert corners(image) == [RED if index == corner else WHITE for index in range(4)]


def test_only_the_crop_box_is_shown():
    (image,) = load_pages(pdf(page(RED_TOP_LEFT, "/CropBox [36 30 100 72] /Rotate 90")))
    assert (image.size, corners(image)) == ((84, 128), [WHITE, RED, WHITE, WHITE])


def test_transparency_is_put_on_white():
    group, half = "/Group << /S /Transparency /CS /DeviceRGB >>", "/ExtGState << /Half << /ca 0.5 >> >>"
    (image,) = load_pages(pdf(page(f"/Half gs {RED_TOP_LEFT}", group, resources=half)))
    np.testing.assert_allclose(corners(image), [(255, 127, 127), WHITE, WHITE, WHITE], atol=1)


def test_annotations_are_drawn_unless_they_are_hidden():
    look = stream("0 0 1 rg 0 0 9 9 re f", "/Subtype /Form /BBox [0 0 9 9]")
    stamp = "<< /Subtype /Stamp /AP << /N 3 0 R >> /Rect [{}] /F {} >>".format
    (image,) = load_pages(pdf(page("", f"/Annots [{stamp('0 0 9 9', 4)} {stamp('135 0 144 9', 2)}]"), objects=[look]))
    assert corners(image) == [WHITE, WHITE, BLUE, WHITE]


@pytest.mark.parametrize("saved_with_its_look", [True, False])
def test_a_filled_form_shows_its_values(saved_with_its_look):
    look = stream("BT /Helv 30 Tf 4 20 Td (1,250) Tj ET", f"/Subtype /Form /BBox [0 0 144 72] /Resources << {FONT} >>")
    field = "<< /Subtype /Widget /FT /Tx /T (sum) /V (1,250) /DA (/Helv 30 Tf 0 g) /Rect [0 0 144 72] /F 4 {} >>"
    objects = [field.format("/AP << /N 4 0 R >>" * saved_with_its_look), look]
    form = f"/AcroForm << /Fields [3 0 R] /DR << {FONT} >> >>"
    (image,) = load_pages(pdf(page("", "/Annots [3 0 R]"), catalog=form, objects=objects))
    assert 0.02 < (np.asarray(image) < 128).mean() < 0.2
    assert corners(image) == [WHITE] * 4  # A viewer's tint over the fields is no part of the page.


def test_what_viewers_open_is_opened():
    file = pdf(page(RED_TOP_LEFT))
    misplaced = file.replace(b"startxref\n", b"startxref\n1")
    for odd in b"\xef\xbb\xbf\r\n" + file, file + bytes(5000), file + b"<html></html>", misplaced:
        assert_same(load_pages(odd), load_pages(file))
    assert len(list(load_pages(locked(b"")))) == 1


def holding_a_huge_image():
    image = stream("0", "/Subtype /Image /Width 20000 /Height 20000 /ColorSpace /DeviceGray /BitsPerComponent 1")
    group = stream("/A Do", "/Subtype /Form /BBox [0 0 9 9] /Resources << /XObject << /A 3 0 R >> >>")
    return pdf(page(), page("/B Do", resources="/XObject << /B 4 0 R >>"), objects=[image, group])


def with_a_scan(data, codec):
    kind = f"/Subtype /Image /Width 300 /Height 300 /ColorSpace /DeviceRGB /BitsPerComponent 8 /Filter /{codec}"
    scan = page("144 0 0 72 0 0 cm /A Do", resources="/XObject << /A 3 0 R >>")
    return pdf(page(), scan, objects=[stream(data, kind)])


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK"])
def test_scans_in_each_codec(mode):
    """Pillow stores these as fax, JPEG, hexadecimal and JPEG 2000 images."""
    scan = Image.new("RGB", (300, 300), "white")
    scan.paste(0, (0, 0, 150, 150))
    (image,) = load_pages(encoded(scan.convert(mode), "PDF"))
    assert [min(corner) > 200 for corner in corners(image)] == [False, True, True, True]


def with_last_link(file, offset):
    """A TIFF whose last directory says that another follows at `offset`."""
    with Image.open(io.BytesIO(file)) as image:
        image.seek(image.n_frames - 1)
        start = image.tag_v2.offset
    link = start + 2 + 12 * struct.unpack_from("<H", file, start)[0]
    return file[:link] + struct.pack("<I", offset) + file[link + 4 :]


def with_a_giant_second_page():
    width = struct.pack("<HHI", 256, 4, 1)
    return tiff(*PAGES[:2]).replace(width + struct.pack("<I", 48), width + struct.pack("<I", 4_000_000))


XFA = "/NeedsRendering true /AcroForm << /Fields [] /XFA 3 0 R >>"
REFUSED = {
    "locked": (locked(b"secret"), "a.pdf: it is locked by a password"),
    "cut short": (scanned(PAGES)[:-2000], "a.pdf: it is a PDF that is cut short"),
    "cut within an edit": (pdf(page()) + b"9 0 obj\n<< /Type /Pa", "cut short"),
    "no structure": (b"%PDF-1.4\nnothing\n%%EOF\n", "a.pdf: it is a damaged PDF"),
    "a page missing": (pdf(page(), page(), count=3), "page 3 of .*a.pdf: the page is missing"),
    "no pages": (pdf(), "it has no pages"),
    "a web page": (b"<html>Please log in</html>", "a.pdf: it is not a PDF"),
    "empty": (b"", "a.pdf: it is not a PDF"),
    "giant": (pdf(page(), page(box="0 0 14400 14400")), "page 2 of .* 28800 x 28800 .* Lower the dpi to 78 or"),
    "endless": (pdf(page(), count=60_000), "over 50,000 pages"),
    "XFA": (pdf(page(), catalog=XFA, objects=[stream("<xdp/>")]), "dynamic XFA form"),
    "TIFF cut short": (tiff(*PAGES)[:-15000], "list of pages is damaged or cut short"),
    "TIFF in a loop": (with_last_link(tiff(*PAGES), 8), "list of pages is damaged"),
    "TIFF giant": (with_a_giant_second_page(), "page 2 of .* 4000000 x 64 pixels, and the limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_locked_damaged_or_huge_file_is_refused_by_the_call(name, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(REFUSED[name][0])
    with pytest.raises(VisionBridgeError, match=REFUSED[name][1]) as error:
        load_pages(path)
    assert str(error.value).count("Cannot read") == 1


def test_a_giant_page_that_is_not_chosen_does_no_harm():
    assert len(list(load_pages(REFUSED["giant"][0], 1))) == 1


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (holding_a_huge_image(), "20000 x 20000 pixels"),
        (with_a_scan(bytes(900), "DCTDecode"), "300 x 300 pixels that is damaged"),
        (tiff(*PAGES[:2])[:-500], "truncated"),
    ],
    ids=["huge", "damaged", "tiff"],
)
def test_a_fault_within_a_page_is_raised_when_it_is_reached(file, cause):
    next(pages := load_pages(file))
    with pytest.raises(VisionBridgeError, match=f"page 2 of the document: .*{cause}"):
        next(pages)


@BOTH
def test_a_file_that_is_replaced_does_not_give_another_documents_pages(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(file)
    pages = load_pages("a")
    os.chdir("..")
    next(pages)
    (tmp_path / "a").write_bytes(file + b"\n")
    with pytest.raises(VisionBridgeError, match="page 2 of a: the file has changed"):
        next(pages)


def test_the_documents_in_a_portfolio_are_not_lost_in_silence(caplog):
    names = "/Names << /EmbeddedFiles << /Names [(a) << /F (June.PDF) >> (b) << /F (invoice.xml) >>] >> >>"
    load_pages(pdf(page(), catalog=f"/Collection << >> {names}"))
    assert caplog.messages == ["the document has attached documents, which are not read: 'June.PDF'."]


def test_a_pdf_names_its_extra_and_a_tiff_needs_none(monkeypatch):
    monkeypatch.setattr(environment, "find_spec", lambda name: None)
    with pytest.raises(VisionBridgeError, match=r"visionbridge\[pdf\]"):
        load_pages(pdf(page()))
    assert_same(load_pages(tiff(*PAGES)), PAGES)


def test_only_one_thread_is_ever_within_pdfium(monkeypatch):
    inside, crowds = set(), []
    load, close = pdfium.FPDF_LoadMemDocument64, pdfium.FPDF_CloseDocument

    def loading(*arguments):
        inside.add(threading.get_ident())
        time.sleep(0.002)
        crowds.append(len(inside))
        return load(*arguments)

    monkeypatch.setattr(pdfium, "FPDF_LoadMemDocument64", loading)
    monkeypatch.setattr(pdfium, "FPDF_CloseDocument", lambda one: (close(one), inside.remove(threading.get_ident())))
    with ThreadPoolExecutor(6) as pool:
        for found in pool.map(lambda file: list(load_pages(file)), [scanned(PAGES)] * 12):
            assert_same(found, PAGES)
    assert set(crowds) == {1}


def test_a_tiffs_pages_may_each_be_stored_in_their_own_way():
    hidden = PAGES[3].convert("RGBA")
    hidden.putalpha(0)
    grey, bits = PAGES[2].convert("L"), PAGES[1].convert("1")
    frames = PAGES[0].quantize(), (bits, {"compression": "group4"}), Image.fromarray(np.asarray(grey) * np.uint16(257))
    turned = PAGES[4].rotate(90, expand=True), {"tiffinfo": {274: 6}, "compression": "tiff_lzw"}
    found = list(load_pages(tiff(*frames, hidden, turned, PAGES[0].quantize(7), PAGES[1])))
    blank = Image.new("RGB", hidden.size, "white")
    assert_same(found, [frames[0], bits, grey, blank, PAGES[4], PAGES[0].quantize(7), PAGES[1]])
    assert_same(map(load_image, found), found)  # None is turned again.


def test_big_and_big_endian_tiffs():
    assert_same(load_pages(encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:], big_tiff=True)), PAGES)
    greys = [image.convert("L") for image in PAGES]
    deep = [Image.fromarray((np.asarray(grey) * np.uint16(257)).astype(">u2")) for grey in greys]
    file = tiff(deep[0], (deep[4], {"tiffinfo": {254: 1}}), *deep[1:])
    assert file.startswith(b"MM")
    assert_same(load_pages(file), greys)


def test_thumbnails_and_masks_are_not_pages():
    mask, old = (PAGES[0].convert("1"), {"tiffinfo": {254: 4}}), (PAGES[1].reduce(4), {"tiffinfo": {255: 2}})
    file = tiff(thumbnail(PAGES[0]), (PAGES[0], {"tiffinfo": {254: 2}}), mask, PAGES[1], old)
    assert_same(load_pages(file), PAGES[:2])
    assert_same(load_pages(file, 2), PAGES[1:2])


@pytest.mark.parametrize(
    ("options", "dpi", "size", "stated"),
    [
        ({"dpi": (204, 98)}, None, (408, 204), 204),
        ({"dpi": (204, 98)}, 100, (200, 100), 100),
        ({"dpi": (204, 98), "tiffinfo": {274: 6}}, None, (204, 408), 204),
        ({"resolution_unit": 3, "x_resolution": 80, "y_resolution": 40}, 254, (510, 245), 254),
        ({"resolution_unit": 1, "x_resolution": 2, "y_resolution": 1}, 300, (408, 196), None),
        ({"dpi": (300, 300)}, None, (408, 98), 300),
        ({"dpi": (1, 1)}, 300, (408, 98), None),
        ({"dpi": (300, 1)}, None, (408, 98), None),
        ({}, 300, (408, 98), None),
    ],
)
def test_a_fax_gets_its_true_shape(options, dpi, size, stated):
    fax = Image.new("1", (408, 98), 1), {"compression": "group3", **options}
    for image in load_pages(tiff(fax, fax), dpi=dpi):
        assert (image.size, image.info.get("dpi")) == (size, stated and (stated, stated))


def test_any_other_image_is_one_page(tmp_path):
    (path := tmp_path / "photo.pdf").write_bytes(encoded(PAGES[0], "JPEG", comment=b"from %PDF-1.7"))
    assert_same(load_pages(path), [load_image(path)])
    with pytest.raises(VisionBridgeError, match="which has 1 page"):
        load_pages(path, 2)


@pytest.mark.parametrize(
    ("file", "cause"), [(tiff(*PAGES), "5 pages"), (tiff(*PAGES)[:-15000], "cut short")], ids=["whole", "cut"]
)
def test_load_image_takes_a_tiffs_first_page_and_says_so(file, cause, caplog):
    assert_same([load_image(file)], PAGES[:1])
    assert "Only the first page" in caplog.text and cause in caplog.text
