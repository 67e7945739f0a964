"""Every family that takes video, against the unmodified model and its own processor."""

from copy import deepcopy

import clips
import numpy as np
import pytest
import torch
from support import pictures, relative_error
from transformers.video_utils import VideoMetadata
from videos import VIDEO_FAMILIES, own_inputs

from visionbridge import Encoder, Video
from visionbridge.export.families import qwen2_vl
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify
from visionbridge.runtime.media.video.sampling import frame_count, frame_indices

IMAGE = pictures((70, 100))[0]


@pytest.fixture(scope="module", params=VIDEO_FAMILIES)
def own(request, exported):
    return exported(request.param)


@pytest.mark.parametrize(("count", "image"), [(5, None), (4, IMAGE)], ids=["odd", "even, beside an image"])
@torch.no_grad()
def test_embeddings_ids_positions_and_logits_equal_the_models(own, count, image):
    encoder, frames = Encoder.load(own.bundle, "cpu"), np.stack(clips.moving(count, (130, 75)))
    # At 6 frames a second, as if every 130th were taken.
    metadata = VideoMetadata(130 * count, 6, frames_indices=list(range(0, 130 * count, 130)))
    video = Video(frames, timestamps=np.array(metadata.frames_indices) / 6)
    messages, theirs = own_inputs(own.processor, video, frames, metadata, image)
    prompt, features = encoder.encode_messages(messages)
    assert prompt.input_ids.tolist() == theirs["input_ids"].tolist()
    assert encoder.count_tokens(video) == len(features[-1].embeddings)
    np.testing.assert_array_equal(features[-1].timestamps, video.timestamps)

    given = {}
    decoder = own.model.get_decoder()
    with decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True):
        expected = own.model(**theirs).logits
    llm = integration.load_llm(encoder)
    inputs = integration.model_inputs(llm, encoder, prompt, features)
    assert relative_error(inputs["inputs_embeds"].numpy(), given["inputs_embeds"].numpy()) < 1e-4
    if prompt.position_ids.ndim == 3:
        assert prompt.position_ids.tolist() == given["position_ids"][-3:].tolist()
    assert relative_error(llm(**inputs).logits.numpy(), expected.numpy()) < 1e-4
    options = {"max_new_tokens": 4, "do_sample": False}
    ours = integration.generate(llm, encoder, prompt, features, **options)
    assert ours.tolist() == own.model.generate(**theirs, **options).tolist()


def test_export_gates_video_and_every_variant_takes_it(own):
    encoder, video = Encoder.load(own.bundle, "cpu"), Video(clips.moving(4), timestamps=range(4))
    gates = [result.gate for result in encoder.manifest.parity if result.passed and "(video)" in result.gate]
    assert gates == ["pixels (video)", "prompt (video)", "fp32 rows (video)"]
    (exact,), (lossy,) = encoder.encode([video]), Encoder.load(own.bundle, "cpu", "int8").encode([video])
    assert 0 <= relative_error(lossy.embeddings, exact.embeddings) < 0.1


@pytest.mark.parametrize(("total", "rate"), [(47, 10), (300, 30), (1801, 29.97), (90_000, 25), (33, 1)])
def test_the_frames_are_those_that_the_processor_takes(own, total, rate):
    sampling, videos = Encoder.load(own.bundle, "cpu").manifest.video.sampling, own.processor.video_processor
    metadata = VideoMetadata(total, rate, duration=total / rate)
    # SmolVLM's num_frames is only a bound, and GLM and MiniCPM ignore it.
    counts = () if type(videos).__name__.startswith(("Smol", "MiniCPM", "Glm")) else (6, 7)
    default = {"fps": sampling.fps} if sampling.fps else {"num_frames": sampling.most}
    for ours, theirs in [((None, None), default), *[((None, n), {"num_frames": n}) for n in counts]]:
        found = frame_indices(sampling, total, rate, frame_count(sampling, total, rate, *ours))
        if sampling.follows_clock:  # its processor fills the last pair at once, and we do so as it is encoded
            found = np.pad(found, (0, -len(found) % sampling.multiple), "edge")
        assert found.tolist() == np.asarray(videos.sample_frames(metadata, **theirs)).tolist()


def test_minicpm_repeats_the_frames_of_a_slow_video_as_its_processor_does(exported, tmp_path):
    own, file = exported("minicpm-v"), tmp_path / "time-lapse.mp4"
    file.write_bytes(clips.clip(frames=3, fps=0.5))
    taken = own.processor.video_processor.sample_frames(VideoMetadata(3, 0.5, duration=6))
    (features,) = Encoder.load(own.bundle, "cpu").encode([file])
    assert features.timestamps.tolist() == [2 * index for index in taken] == [0, 0, 2, 2, 4, 4]
    assert verify(own.bundle, [file]).passed


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize("is_capped", [False, True])
def test_frames_are_sized_as_with_the_real_checkpoints_settings(exported, name, is_capped):
    own = exported(name)
    processor, side = deepcopy(own.processor), 8
    videos = processor.video_processor
    # The real bounds in merged patches, with the tiny model's patches.
    least, most = (4, 16384) if name == "qwen2.5-vl" else (4, 24576)
    videos.size.shortest_edge, videos.size.longest_edge = least * side**2, most * side**2
    videos.cap_pixels_per_frame = is_capped
    rule = qwen2_vl.video(processor, own.model.config, qwen2_vl.geometry(processor, own.model.config)).settings.geometry
    for count, width, height in (2, 548, 308), (21, 548, 308), (768, 183, 137), (3, 9, 7), (200, 308, 548):
        frames = torch.zeros(1, 1, 3, height, width, dtype=torch.uint8).expand(1, count, -1, -1, -1)
        options = {"factor": side, "temporal_factor": 2, "cap_pixels_per_frame": is_capped}
        shape = videos.resize(frames.to("meta").float(), videos.size, videos.resample, **options).shape[-2:]
        assert rule.plan_frame(width, height, count).grid == (shape[0] // side, shape[1] // side)
