"""What the GPU tests share."""

import inspect
import textwrap

import msgspec
from support import pictures

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.pipeline import tiles_made_by
from visionbridge.runtime.requests import ImageRequest

IMAGES = pictures((640, 480), (50, 200), (313, 3), (1, 1), (97, 96), (1500, 900))


def assert_close(ours, expected, precision="fp16"):
    pairs = [(to_numpy(a.embeddings), b.embeddings) for a, b in zip(ours, expected, strict=True)]
    pairs += [
        (to_numpy(a.deepstack), b.deepstack) for a, b in zip(ours, expected, strict=True) if b.deepstack is not None
    ]
    assert compare_embeddings(pairs, precision).failures == ()


def device_tiles(encoder, image, geometry, gpu_jpeg=False):
    request = ImageRequest(ImageSource.read(image), msgspec.structs.replace(encoder.manifest, geometry=geometry))
    with encoder.tower.session() as session:
        session.gpu_jpeg = gpu_jpeg
        return tiles_made_by(session, request)


def captured(encoder):
    """The shapes that have a CUDA graph, in each session."""
    with encoder.tower.session() as first, encoder.tower.session() as second:
        return [list(session.graphs.captured) for session in (first, second)]


def plant(monkeypatch, owner, name, sound, faulty):
    """Put a fault into the source of a function or a method."""
    function = inspect.unwrap(getattr(owner, name))
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(sound) == 1
    exec(compile(source.replace(sound, faulty), f"the faulty {name}", "exec"), function.__globals__, scope)
    monkeypatch.setattr(owner, name, scope[name])
