"""PDFs and TIFFs for the tests, written without the library that reads them."""

import hashlib
import io
import zlib

from PIL import TiffImagePlugin

_PADDING = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")
FONT = "/Font << /Helv << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def stream(data, entries=""):
    data = data.encode() if isinstance(data, str) else data
    return f"<< {entries} /Length {len(data)} >>\nstream\n".encode() + data + b"\nendstream"


def page(content="", entries="", box="0 0 144 72", resources=""):
    return f"/MediaBox [{box}] /Resources << {FONT} {resources} >> {entries}", content


def pdf(*pages, catalog="", objects=(), trailer="", count=None):
    """`objects` are numbered from 3. Each page and its content follow them."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    bodies = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>"]
    bodies += [f"<< /Type /Pages /Kids [{kids}] /Count {count or len(pages)} >>", *objects]
    for entries, content in pages:
        bodies += [f"<< /Type /Page /Parent 2 0 R {entries} /Contents {len(bodies) + 2} 0 R >>", stream(content)]
    file, table = bytearray(b"%PDF-1.7\n"), f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body.encode() if isinstance(body, str) else body)
    end = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + (table + end).encode()


def scanned(images, dpi=144):
    """A PDF whose pages are these RGB images, without loss."""
    kind, objects, pages = "/Subtype /Image /ColorSpace /DeviceRGB /BitsPerComponent 8 /Filter /FlateDecode", [], []
    for number, image in enumerate(images, 3):
        width, height = (edge * 72 / dpi for edge in image.size)
        objects.append(stream(zlib.compress(image.tobytes(), 0), f"{kind} /Width {image.width} /Height {image.height}"))
        content, named = f"{width} 0 0 {height} 0 0 cm /Scan Do", f"/XObject << /Scan {number} 0 R >>"
        pages.append(page(content, box=f"0 0 {width} {height}", resources=named))
    return pdf(*pages, objects=objects)


def locked(password):
    """One empty page, under the 40-bit scheme of PDF 1.1. With no password, only printing and copying are locked."""
    owner, permissions, identifier = bytes(32), -64, bytes(16)
    seed = (password + _PADDING)[:32] + owner + permissions.to_bytes(4, "little", signed=True) + identifier
    user = _rc4(hashlib.md5(seed).digest()[:5], _PADDING)
    lock = f"<< /Filter /Standard /V 1 /R 2 /P {permissions} /O <{owner.hex()}> /U <{user.hex()}> >>"
    return pdf(page(), objects=[lock], trailer=f"/Encrypt 3 0 R /ID [<{identifier.hex()}> <{identifier.hex()}>]")


def _rc4(key, data):
    state, j, out = list(range(256)), 0, bytearray()
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    j = 0
    for i, byte in enumerate(data, 1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        out.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(out)


def tiff(*frames):
    """Each frame is an image, or an image and Pillow's options for it."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for frame in frames:
            image, options = frame if isinstance(frame, tuple) else (frame, {})
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return file.getvalue()


def thumbnail(image):
    return image.reduce(4), {"tiffinfo": {254: 1}}
