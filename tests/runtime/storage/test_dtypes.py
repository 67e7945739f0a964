"""Embeddings in 16 bits, in files and in replies."""

import asyncio

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from server import serving
from support import pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime import load_features
from visionbridge.runtime.storage.dtypes import to_stored
from visionbridge.serving.client import AsyncClient, Client


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_they_are_rounded_as_torch_rounds_them(exported, run, dtype):
    bundle = exported("qwen3-vl").bundle
    encoder, options = Encoder.load(bundle, "cpu"), {"max_tokens": 9, "reduction": "select"}
    (exact,) = encoder.encode("photo.png", **options)
    arguments = "--dtype", dtype, "--max-tokens", 9, "--reduction", "select"
    assert run("encode", bundle, "photo.png", "--out", "a.safetensors", *arguments).code == 0
    assert load_file("a.safetensors")["photo.png"].dtype == getattr(torch, dtype)
    with serving(encoder) as server, Client(str(server.base_url)) as client:
        (replied,) = client.encode("photo.png", dtype=dtype, **options)
    for found in replied, load_features("a.safetensors")["photo.png"]:
        for name in "embeddings", "deepstack":
            expected = torch.from_numpy(getattr(exact, name)).to(getattr(torch, dtype)).float()
            np.testing.assert_array_equal(getattr(found, name), expected, strict=True)
        np.testing.assert_array_equal(found.kept, exact.kept)
        assert found.embeddings.flags.writeable


def test_ties_round_to_even_and_an_overflow_is_an_error():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8), 7e4], np.float32)
    assert (
        to_stored(values, "bfloat16")[1].tobytes()
        == torch.tensor(values).bfloat16().view(torch.int16).numpy().tobytes()
    )
    with pytest.raises(VisionBridgeError, match="overflow float16"):
        to_stored(values, "float16")


def test_the_async_client_gives_what_the_encoder_does(tiled):
    encoder, images = Encoder.load(tiled.bundle, "cpu"), pictures((120, 90), (50, 70), (9, 9))

    async def use(url):
        async with AsyncClient(url, "key") as client:
            with pytest.raises(VisionBridgeError, match="answered 400: Unknown dtype"):
                await client.encode(images, dtype="int4")
            return await asyncio.gather(client.encode(images[0]), client.encode(images[1:]), client.encode([]))

    with serving(encoder, "key") as server:
        first, rest, none = asyncio.run(use(str(server.base_url)))
    for found, expected in zip(first + rest + none, encoder.encode(images), strict=True):
        np.testing.assert_array_equal(found.embeddings, expected.embeddings)
