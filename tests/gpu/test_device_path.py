"""What only a GPU can show. `scripts/gpu-check` runs these."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from support import encoded, pictures, with_orientation

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_pixels, compare_rows
from visionbridge.bundle.probes import Probe, Probes
from visionbridge.bundle.rules import Area, BestFit, ClosestRatio, FixedSize, Tiles
from visionbridge.bundle.writing import seal
from visionbridge.export import export_projector, load_tower_module
from visionbridge.integrations import transformers as integration
from visionbridge.runtime import build_engine, load_image
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.reducing import unsound
from visionbridge.runtime.tiling import make_tiles

pytestmark = pytest.mark.gpu
IMAGES = pictures((640, 480), (50, 200), (313, 3), (1, 1), (97, 96), (1500, 900))


@pytest.fixture(scope="module")
def with_engine(tiled, tmp_path_factory):
    @cache
    def build():
        folder = shutil.copytree(tiled.bundle, tmp_path_factory.mktemp("gpu") / "bundle")
        build_engine(folder, max_batch=8)
        return folder

    return build


@pytest.fixture(scope="module", params=["tensorrt", "torch"])
def encoder(request, tiled, with_engine):
    if request.param == "tensorrt":
        return Encoder.load(with_engine(), "tensorrt", cache_bytes=0)
    from visionbridge.integrations.pytorch import compiled_encoder

    return compiled_encoder(tiled.bundle, load_tower_module(tiled.bundle), max_batch=8, cache_bytes=0)


@pytest.fixture(scope="module")
def on_cpu(tiled):
    return Encoder.load(tiled.bundle, "cpu")


def assert_close(ours, expected):
    pairs = [(a.embeddings, b.embeddings) for a, b in zip(ours, expected, strict=True)]
    assert compare_rows(pairs, "fp16").failures == ()


def device_tiles(encoder, image, geometry, gpu_jpeg=False):
    job = Job(ImageSource.read(image), msgspec.structs.replace(encoder.manifest, geometry=geometry))
    with encoder.tower.lane() as lane:
        lane.gpu_jpeg = gpu_jpeg
        (tiles,) = [tiles.get() for _, tiles in lane.tiles([job])]
    return tiles


def test_mixed_sizes_beyond_the_profile_match_the_cpu_before_and_after_capture(encoder, on_cpu):
    inputs = [*IMAGES, encoded(IMAGES[0]), np.asarray(IMAGES[1])]
    for _ in range(4):
        assert_close(encoder.encode(inputs), on_cpu.encode(inputs))
    with encoder.tower.lane() as lane:
        assert 0 < len(lane.runner.prepare.captured) <= 8
    assert encoder.encode([]) == []


def test_every_familys_engine_matches_the_cpu(family, tmp_path):
    folder = shutil.copytree(family.bundle, tmp_path / "bundle")
    build_engine(folder, max_batch=4)
    images = pictures((640, 480), (50, 200), (64, 48), (9, 9), (320, 240))
    ours, expected = (Encoder.load(folder, backend, cache_bytes=0) for backend in ("tensorrt", "cpu"))
    for _ in range(4):
        assert_close(ours.encode(images, prompt="Why?"), expected.encode(images, prompt="Why?"))
    for reduction in "average", "max":
        if not unsound(ours.manifest, reduction):
            options = {"max_tokens": ours.count_tokens(640, 480) - 1, "reduction": reduction}
            assert_close(ours.encode(images, **options), expected.encode(images, **options))


def test_equal_tiles_keep_their_places(encoder, on_cpu):
    page = Image.new("RGB", (96, 96), "white")
    page.paste(IMAGES[4].crop((0, 0, 20, 20)), (38, 70))
    assert_close(encoder.encode([page, page, IMAGES[3]]), on_cpu.encode([page, page, IMAGES[3]]))


@pytest.mark.parametrize(
    "geometry",
    [
        Tiles((32, 32), "lanczos", 96, 4096, True),
        FixedSize((32, 32), "bicubic", 36),
        FixedSize((32, 32), "bilinear", (20, 50)),
        FixedSize((32, 32), "bicubic", 32, (122, 116, 104)),
        ClosestRatio((32, 32), "bicubic", 1, 6),
        BestFit((32, 32), "bicubic", ((64, 32), (32, 96), (64, 64))),
        Area((8, 8), "bicubic", 256, 9000, 400),
    ],
)
def test_the_gpu_follows_the_same_plan_as_the_cpu(encoder, geometry):
    pairs = [(device_tiles(encoder, i, geometry), make_tiles(i, plan_image(geometry, *i.size))) for i in IMAGES]
    assert compare_pixels(pairs).failures == ()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("gpu_jpeg", [False, True])
def test_a_jpeg_is_turned_upright_on_the_gpu(encoder, orientation, gpu_jpeg):
    if gpu_jpeg:
        pytest.importorskip("nvidia.nvimgcodec")
    file, geometry = with_orientation(IMAGES[0], orientation), encoder.manifest.geometry
    ours, expected = device_tiles(encoder, file, geometry, gpu_jpeg), device_tiles(encoder, load_image(file), geometry)
    assert np.abs(ours.astype(int) - expected).mean() <= (1 if gpu_jpeg else 0)


def test_unusual_jpegs_match_and_a_truncated_one_is_refused(encoder, on_cpu):
    photo = IMAGES[0]
    files = [encoded(photo.convert(mode), "JPEG") for mode in ("L", "CMYK", "RGB")]
    files += [encoded(photo, "JPEG", progressive=True), encoded(photo, "JPEG", subsampling=0)]
    files += [encoded(image, "JPEG") for image in IMAGES[1:]]
    with pytest.raises(VisionBridgeError, match=r"image 1.*truncated"):
        encoder.encode([files[2], files[2][: len(files[2]) // 2]])
    for order in files, files[::-1]:
        assert_close(encoder.encode(order), on_cpu.encode(order))


def test_eight_threads_equal_serial_and_keep_their_results(encoder, on_cpu):
    images = pictures(*[(40 + 9 * index, 300 - 7 * index) for index in range(32)])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda image: encoder.encode([image], on_device=True)[0], images * 4))
    pairs = [(a.embeddings.get(), b.embeddings) for a, b in zip(results, on_cpu.encode(images * 4), strict=True)]
    assert compare_rows(pairs, "fp16").failures == ()


def test_dropped_rows_are_not_reused_while_another_stream_still_reads_them(encoder, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.device.memory._QUARANTINE_BYTES", 1)
    first, second = pictures((200, 200), (200, 200))
    for _ in range(4):
        expected = encoder.encode([first])[0].embeddings
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.from_dlpack(encoder.encode([first], on_device=True)[0].embeddings)
        copy = torch.empty_like(rows)
        torch.cuda._sleep(10**9)
        copy.copy_(rows)
        del rows
    for _ in range(4):
        encoder.encode([second], on_device=True)
    torch.cuda.synchronize()
    np.testing.assert_allclose(copy.cpu().numpy(), expected, atol=0.02)


def test_the_steady_state_allocates_nothing(encoder, monkeypatch):
    import cupy

    monkeypatch.setattr("visionbridge.runtime.device.memory._QUARANTINE_BYTES", 2**16)

    def reserved():
        for _ in range(30):
            encoder.encode(IMAGES[:2], on_device=True)
        return encoder.tower._rows._pool.total_bytes(), cupy.get_default_memory_pool().total_bytes()

    assert reserved() == reserved()


def test_stitch_makes_no_copy_through_the_host(encoder, on_cpu, tiled):
    llm = integration.load_llm(encoder, dtype=torch.float32)
    features = encoder.encode(IMAGES[:2], on_device=True)
    prompt = encoder.prompt(["<image>and<image>", "none"], features)
    address = torch.from_dlpack(features[0].embeddings).data_ptr()
    assert address == features[0].embeddings.data.ptr
    stitched = encoder.stitch(prompt, features, llm.get_input_embeddings())
    expected = on_cpu.stitch(prompt, on_cpu.encode(IMAGES[:2]), tiled.model.get_input_embeddings())
    assert stitched.is_cuda
    torch.testing.assert_close(stitched.cpu(), expected, atol=0.05, rtol=0.02)
    assert integration.generate(llm, encoder, prompt, features, max_new_tokens=2).shape[0] == 2


def test_cached_rows_belong_to_each_caller(encoder):
    cached = Encoder(encoder.bundle, encoder.tower)
    first = cached.encode(IMAGES[:1], on_device=True)[0].embeddings
    expected = first.get()
    first[...] = 0
    np.testing.assert_array_equal(cached.encode(IMAGES[:1], on_device=True)[0].embeddings.get(), expected)
    np.testing.assert_array_equal(cached.encode(IMAGES[:1])[0].embeddings, expected)


def test_auto_picks_the_engine_that_was_proven_here(with_engine):
    encoder = Encoder.load(with_engine())
    assert (encoder.backend, encoder.precision) == ("tensorrt", "fp16")
    assert encoder.manifest.engines[0].proven_on == encoder.tower.gpu.name


def test_an_engine_that_fails_its_probes_does_not_serve(with_engine, tmp_path):
    opened = Bundle.open(shutil.copytree(with_engine(), tmp_path / "bundle"))
    (case,) = Probes.load(opened.checked(opened.manifest.probes)).cases
    Probes([Probe(case.batch, case.tokens, case.rows[::-1])]).save(opened.folder / opened.manifest.probes)
    seal(opened.folder, opened.manifest)
    with pytest.raises(GateError, match="will not serve"):
        Encoder.load(opened.folder)


def test_an_engine_for_another_gpu_says_how_to_rebuild(with_engine, tmp_path):
    opened = Bundle.open(shutil.copytree(with_engine(), tmp_path / "bundle"))
    other = msgspec.structs.replace(opened.manifest.engines[0], target="sm61")
    seal(opened.folder, msgspec.structs.replace(opened.manifest, engines=(other,)))
    with pytest.raises(VisionBridgeError, match=r"built for sm61.*visionbridge build"):
        Encoder.load(opened.folder, "tensorrt")


def test_an_fp32_engine_is_inside_the_fp32_gate(bundle, on_cpu):
    build_engine(bundle, "fp32", max_batch=4)
    pairs = zip(Encoder.load(bundle, "tensorrt", "fp32").encode(IMAGES[:2]), on_cpu.encode(IMAGES[:2]), strict=True)
    assert compare_rows([(a.embeddings, b.embeddings) for a, b in pairs], "fp32").failures == ()


@torch.no_grad()
def test_a_projector_engine_takes_any_batch_and_refuses_overflow(tmp_path):
    torch.manual_seed(0)
    projector = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 48))
    export_projector(projector, tmp_path / "bundle", 32, engine=False)
    build_engine(tmp_path / "bundle", max_batch=4, max_tokens=300)
    encoder = Encoder.load(tmp_path / "bundle", "tensorrt")
    for shape in (1, 1), (5, 300), (9, 33):
        features = torch.randn(*shape, 32)
        assert compare_rows([(encoder.project(features.numpy()), projector(features).numpy())], "fp16").failures == ()
    with pytest.raises(VisionBridgeError, match="NaN or infinity"):
        encoder.project(np.full((1, 4, 32), 1e6, np.float32))
    with pytest.raises(VisionBridgeError, match="--max-tokens 301"):
        encoder.project(np.zeros((1, 301, 32), np.float32))
    assert np.isfinite(encoder.project(np.ones((1, 4, 32), np.float32))).all()
