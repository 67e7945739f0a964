"""Measures and draws a PDF's pages with PDFium, which is imported only when a file is opened.

PDFium is not thread-safe, even across documents. So a document is opened, used and closed under one lock, through the C
interface: pypdfium2's own classes may be closed by the garbage collector, on any thread. A document is also opened anew
for each page, since PDFium keeps all that it has parsed until the document is closed.
"""

import ctypes
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from PIL import Image

from visionbridge.environment import install_line, missing
from visionbridge.runtime.media.pixel_limit import MAX_PIXELS

HEAD_BYTES = 1024
POINTS_PER_INCH = 72
_TAIL_BYTES = 2**20
# A small image may be inline, with a colour space that PDFium finds only as it draws.
_SMALLEST_CHECKED = 256 * 256
_WHITE = 0xFFFFFFFF

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock held, and PDFium halfway through a page
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def is_pdf(head: bytes) -> bool:
    """Viewers allow some text before the signature. An image that has it in a comment is not a PDF."""
    before, signature, _ = head[:HEAD_BYTES].partition(b"%PDF-")
    return bool(signature) and b"\0" not in before and not before.startswith(b"\xff\xd8")


def check_end(file: IO[bytes]) -> None:
    """PDFium would show what is left of a file that is cut short: blank pages, or the document before its last edit."""
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    _, marker, after = file.read().rpartition(b"%%EOF")
    if not marker or re.search(rb"\d\s+obj\b", after):
        raise ValueError("it is a PDF that is cut short, so pages may be missing. Download or save it again")


class Pdf:
    """An open document, which may be used only within the block of `open_pdf`."""

    def __init__(self, pdfium: Any, handle: Any) -> None:
        self._pdfium, self._handle = pdfium, handle

    def __len__(self) -> int:
        return int(self._pdfium.FPDF_GetPageCount(self._handle))

    def inches(self, index: int) -> tuple[float, float]:
        """A page's width and height, cropped and rotated. Its content is not read."""
        size = self._pdfium.FS_SIZEF()
        if not self._pdfium.FPDF_GetPageSizeByIndexF(self._handle, index, size):
            raise ValueError("the page is missing or damaged")
        return size.width / POINTS_PER_INCH, size.height / POINTS_PER_INCH

    def attachments(self) -> list[str]:
        pdfium, names = self._pdfium, []
        for index in range(pdfium.FPDFDoc_GetAttachmentCount(self._handle)):
            attachment = pdfium.FPDFDoc_GetAttachment(self._handle, index)
            name = (ctypes.c_ushort * (pdfium.FPDFAttachment_GetName(attachment, None, 0) // 2))()
            pdfium.FPDFAttachment_GetName(attachment, name, ctypes.sizeof(name))
            names.append(bytes(name).decode("utf-16-le", "replace").rstrip("\0"))
        return names

    def draw(self, index: int, size: tuple[int, int]) -> Image.Image:
        """A page as a viewer shows it: on white, with its annotations and the values of its form."""
        pdfium, (width, height) = self._pdfium, size
        callbacks, pixels = pdfium.FPDF_FORMFILLINFO(version=2), (ctypes.c_ubyte * (4 * width * height))()
        with ExitStack() as stack:
            form = pdfium.FPDFDOC_InitFormFillEnvironment(self._handle, callbacks)
            stack.callback(pdfium.FPDFDOC_ExitFormFillEnvironment, form)
            if not (page := pdfium.FPDF_LoadPage(self._handle, index)):
                raise ValueError("the page is missing or damaged")
            stack.callback(pdfium.FPDF_ClosePage, page)
            pdfium.FORM_OnAfterLoadPage(page, form)
            stack.callback(pdfium.FORM_OnBeforeClosePage, page, form)
            self._check_images(page)
            if not (bitmap := pdfium.FPDFBitmap_CreateEx(width, height, pdfium.FPDFBitmap_BGRx, pixels, 4 * width)):
                raise ValueError(f"PDFium cannot draw {width} x {height} pixels. Lower the dpi")
            stack.callback(pdfium.FPDFBitmap_Destroy, bitmap)
            pdfium.FPDFBitmap_FillRect(bitmap, 0, 0, width, height, _WHITE)
            pdfium.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, pdfium.FPDF_ANNOT)
            pdfium.FPDF_FFLDraw(form, bitmap, page, 0, 0, width, height, 0, pdfium.FPDF_ANNOT)
        return Image.frombytes("RGB", size, memoryview(pixels).cast("B"), "raw", "BGRX")

    def _images(self, objects: Iterable[Any]) -> Iterator[Any]:
        pdfium = self._pdfium
        for one in objects:
            if (kind := pdfium.FPDFPageObj_GetType(one)) == pdfium.FPDF_PAGEOBJ_FORM:
                count = pdfium.FPDFFormObj_CountObjects(one)
                yield from self._images(map(partial(pdfium.FPDFFormObj_GetObject, one), range(count)))
            elif kind == pdfium.FPDF_PAGEOBJ_IMAGE:
                yield one

    def _check_images(self, page: Any) -> None:
        """PDFium leaves out an image that it cannot decode, so a damaged scan would be a blank page."""
        pdfium, width, height = self._pdfium, ctypes.c_uint(), ctypes.c_uint()
        objects = map(partial(pdfium.FPDFPage_GetObject, page), range(pdfium.FPDFPage_CountObjects(page)))
        for image in self._images(objects):
            pdfium.FPDFImageObj_GetImagePixelSize(image, width, height)
            pixels, held = width.value * height.value, f"it holds an image of {width.value} x {height.value} pixels"
            if pixels > MAX_PIXELS:
                raise ValueError(f"{held}, and the limit is {MAX_PIXELS // 10**6} megapixels")
            if pixels >= _SMALLEST_CHECKED:
                pdfium.FPDFImageObj_GetImageMetadata(image, page, found := pdfium.FPDF_IMAGEOBJ_METADATA())
                if not found.bits_per_pixel:
                    raise ValueError(f"{held} that is damaged")


@contextmanager
def open_pdf(source: Path | bytes) -> Iterator[Pdf]:
    if missing("pdf"):
        raise ValueError(f"it is a PDF, which needs pypdfium2. Run: {install_line('pdf')}")
    with _lock:
        import pypdfium2.raw as pdfium

        if isinstance(source, bytes):
            handle = pdfium.FPDF_LoadMemDocument64(source, len(source), None)
        else:
            handle = pdfium.FPDF_LoadDocument(os.fsencode(source), None)
        if not handle:
            if pdfium.FPDF_GetLastError() in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
                raise ValueError("it is locked by a password or a certificate. Save a copy that is not locked")
            raise ValueError("it is a damaged PDF")
        try:
            if pdfium.FPDF_GetFormType(handle) == pdfium.FORMTYPE_XFA_FULL:
                raise ValueError("it is a dynamic XFA form, whose pages are not in the file. Print it to a PDF first")
            yield Pdf(pdfium, handle)
        finally:
            pdfium.FPDF_CloseDocument(handle)
