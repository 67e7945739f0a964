"""Makes the 1080p clips that video is timed on: `python -m visionbridge.bench.clips FOLDER`."""

import math
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

SECONDS = 10
FPS = 30
SIZE = 1920, 1080
COPIES = {"10min.mp4": 60, "1h.mp4": 360}


def make_clips(folder: Path) -> list[Path]:
    """Write `10s.mp4`, and the longer clips that repeat it. Those that exist already are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, copies in {"10s.mp4": 1, **COPIES}.items():
        if not (folder / name).exists():
            partial = folder / f"partial-{name}"
            if copies == 1:
                _encode(partial)
            else:
                _repeat(folder / "10s.mp4", partial, copies)
            partial.rename(folder / name)
    return [folder / name for name in ("10s.mp4", *COPIES)]


def _photo(name: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def _scene() -> Iterator[np.ndarray]:
    """A camera pans and zooms over a photograph while two others cross it, with a sensor's noise on top."""
    backdrop = _photo("motorcycle_left.png")
    cat, astronaut = _photo("chelsea.png"), _photo("astronaut.png")
    random = np.random.default_rng(0)
    noise = random.integers(0, 5, (SIZE[1] + 64, SIZE[0], 1), np.uint8).repeat(3, axis=2)
    for number in range(SECONDS * FPS):
        part = number / (SECONDS * FPS)
        width = backdrop.width * (0.9 - 0.2 * part)
        height = width * SIZE[1] / SIZE[0]
        left, top = (backdrop.width - width) * part, (backdrop.height - height) * (1 + math.sin(6 * part)) / 2
        image = backdrop.resize(SIZE, Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        image.paste(cat, (round(1400 * part), round(400 + 300 * math.sin(9 * part))))
        image.paste(astronaut, (round(1400 * (1 - part)), round(280 + 250 * math.cos(7 * part))))
        shift = random.integers(64)
        yield np.minimum(np.asarray(image), 251) + noise[shift : shift + SIZE[1]]


def _encode(path: Path) -> None:
    """x264's defaults: CRF 23, three B-frames, and a keyframe every 250 frames."""
    import av

    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", rate=FPS)
        stream.cctx.width, stream.cctx.height = SIZE
        stream.cctx.thread_type = "FRAME"  # PyAV's default would cut each frame into slices
        for pixels in _scene():
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())


def _repeat(source: Path, path: Path, copies: int) -> None:
    import av

    with av.open(str(path), "w") as output:
        for copy in range(copies):
            with av.open(str(source)) as clip:
                original = clip.streams.video[0]
                stream = output.streams.video[0] if copy else output.add_stream_from_template(original)
                shift = copy * (original.duration or 0)
                for packet in clip.demux(original):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


if __name__ == "__main__":
    print(*make_clips(Path(sys.argv[1])), sep="\n")
