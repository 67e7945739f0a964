"""Frames with their times in C++, against Python's `Video(frames, timestamps=...)`."""

import json
import os
import shutil

import clips
import numpy as np
import pytest
from native import BAD_IMAGE, INVALID_ARGUMENT, TOO_SMALL, UNAVAILABLE, assert_same_embeddings, assert_same_rows
from PIL import Image
from support import encoded, pictures
from videos import VIDEO_FAMILIES

from visionbridge import Encoder, ImageFeatures, Video, VisionBridgeError
from visionbridge.runtime.prompting.prompts import image_text
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import VideoRequest

IMAGES = pictures((70, 100), (48, 32))
CLIPS = [
    (1, 130, 75),
    (2, 3, 5),
    (3, 9, 7),
    (21, 548, 308),
    (115, 75, 130),
    (200, 640, 480),
    (1101, 8, 8),
    (2048, 9, 8),
]
"""Frames, width and height."""


def video(*times, size=(130, 75)):
    return Video(clips.moving(len(times), size), timestamps=times)


def request_for(folder, name, media, **settings):
    def picture(source):
        path = folder / f"{name}-{len(list(folder.glob(f'{name}-*')))}"
        if isinstance(source, Image.Image):
            path.write_bytes(encoded(source))
            return {"path": path}
        path.write_bytes(source.tobytes())
        return {"path": path, "width": source.shape[1], "height": source.shape[0]}

    entries = [
        {"images": list(map(picture, one.source)), "timestamps": list(one.timestamps)}
        if isinstance(one, Video)
        else {"images": [picture(one)]}
        for one in media
    ]
    return {"media": entries, "together": True, "out": folder / name, **settings}


def prompt_for(encoder, media):
    marker = encoder.text.video.wrapper or encoder.text.video.marker
    return "é " + " and ".join(marker if isinstance(one, Video) else encoder.text.image_marker for one in media) + "?"


def with_video_settings(source, folder, geometry=(), **settings):
    shutil.copytree(source, folder, copy_function=os.link)
    manifest = json.loads((folder / "bundle.json").read_text())
    manifest["video"] |= settings
    manifest["video"]["geometry"].update(geometry)
    (folder / "bundle.json").unlink()
    (folder / "bundle.json").write_text(json.dumps(manifest))
    return folder


def blank(count, width, height):
    return Video([np.zeros((height, width, 3), np.uint8)] * count, timestamps=(np.arange(count) * 33.35).tolist())


def clip_sizes():
    return [{"size": size, "timestamps": blank(count, *size).timestamps} for count, *size in CLIPS]


def expected_of_clips(encoder):
    for clip in (blank(*size) for size in CLIPS):
        tokens, times = encoder.count_tokens(clip), np.array(clip.timestamps)
        plan = VideoRequest.open(clip, "a clip", encoder.manifest, Options()).frame_plan
        features = ImageFeatures(
            np.empty((tokens, 0)), plan.grid, timestamps=times, duration=times[-1], tile_tokens=plan.tile_tokens
        )
        yield {"tokens": tokens, "text": image_text(encoder.text, features)}


@pytest.mark.parametrize("name", VIDEO_FAMILIES)
@pytest.mark.costly
def test_every_family_that_takes_video(name, exported, drive, tmp_path):
    encoder, cases = Encoder.load(exported(name).bundle, "cpu"), []
    still = Video([IMAGES[0]] * 4, timestamps=[0, 1, 2, 3])
    odd, even = video(0.25, 21.7, 59.99, 61, 3725.5), video(1, 1.1, 1.45, 2, size=(40, 90))
    for number, media in enumerate([[odd], [IMAGES[0], even], [still, IMAGES[0], video(7), IMAGES[1]]]):
        (features,), text = encoder.encode([media]), prompt_for(encoder, media)
        prompt = encoder.prompt(text, features)
        request = request_for(tmp_path, str(number), media, prompt=text, ids=prompt.input_ids[0].tolist())
        cases.append((features, prompt, request))
    (answer,) = drive({"bundle": encoder.bundle.folder, "clips": clip_sizes(), "encode": [c[-1] for c in cases]})

    layout = encoder.text.video
    template = layout.chat_template and str(encoder.bundle.folder / layout.chat_template)
    assert answer["video"] == [layout.marker, layout.placeholder_id, template or ""]
    assert answer["clips"] == list(expected_of_clips(encoder))
    for (features, prompt, request), found in zip(cases, answer["encode"], strict=True):
        assert found["shapes"] == [[len(one.embeddings), *one.grid] for one in features]
        assert_same_rows(encoder, features, request["out"])
        assert found["on device"] == UNAVAILABLE
        assert encoder._prompter.encode(found["expanded"], found["needs_special_tokens"]) == request["ids"]
        stitched, types = found["stitched"], prompt.token_type_ids
        assert stitched["positions"] == prompt.position_ids.ravel().tolist()
        assert stitched["token_types"] == ([0] * len(request["ids"]) if types is None else types[0].tolist())
        assert stitched["one short"] == [TOO_SMALL] * 3 + [INVALID_ARGUMENT]
        assert_same_embeddings(encoder, prompt, features, request["out"])


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3-vl"])
def test_a_cap_on_a_videos_pixels(name, exported, drive, tmp_path):
    source = exported(name).bundle
    bundle = with_video_settings(source, tmp_path / "bundle", {"cap": 4000, "most": 200_000})
    (answer,) = drive({"bundle": bundle, "clips": clip_sizes()})
    assert answer["clips"] == list(expected_of_clips(Encoder.load(bundle, "cpu")))


def test_a_clip_is_refused_where_python_shrinks_it_to_most_tokens(exported, drive, tmp_path):
    source, clip = exported("qwen2-vl").bundle, video(0, 1, 2)
    tokens, request = Encoder.load(source, "cpu").count_tokens(clip), request_for(tmp_path, "out", [clip])
    bundles = [with_video_settings(source, tmp_path / str(most), most_tokens=most) for most in (tokens, tokens - 1)]
    clips = [{"size": [130, 75], "timestamps": [0, 1, 2]}]
    fits, over = drive(*({"bundle": bundle, "clips": clips, "encode": [request]} for bundle in bundles))
    assert fits["clips"][0]["tokens"] == fits["encode"][0]["shapes"][0][0] == tokens
    assert Encoder.load(bundles[1], "cpu").count_tokens(clip) < tokens
    for answer in over["clips"][0], over["encode"][0]:
        assert answer["status"] == BAD_IMAGE and f"{tokens} tokens" in answer["message"]


def test_a_bad_video_is_refused_as_in_python(exported, tiled, drive, tmp_path):
    encoder, frames = Encoder.load(exported("qwen3-vl").bundle, "cpu"), clips.moving(2, (16, 16))
    cases = [(Video(frames, timestamps=t), INVALID_ARGUMENT, "must rise") for t in ([1, 1], [-1, 0], [0, 86400])]
    cases += [
        (Video(frames, timestamps=[0]), INVALID_ARGUMENT, "2 frames and 1 timestamps"),
        (Video([], timestamps=[]), INVALID_ARGUMENT, "frame"),
        (Video([frames[0], frames[1][:8]], timestamps=[0, 1]), BAD_IMAGE, "another size than its first"),
        (video(0, size=(2010, 10)), BAD_IMAGE, "too thin"),
    ]
    requests = [request_for(tmp_path, str(index), [IMAGES[1], case[0]]) for index, case in enumerate(cases)]
    long = request_for(tmp_path, "long", [video(0, size=(8, 8))])
    long["media"] = [{"images": long["media"][0]["images"] * 2049, "timestamps": list(range(2049))}]
    answer, without = drive(
        {"bundle": encoder.bundle.folder, "encode": [*requests, long]}, {"bundle": tiled.bundle, "encode": [long]}
    )
    cases.append((blank(2049, 8, 8), INVALID_ARGUMENT, "Take fewer"))
    for (clip, status, cause), found in zip(cases, answer["encode"], strict=True):
        assert found["status"] == status and cause in found["message"], found
        with pytest.raises(VisionBridgeError, match=cause):
            encoder.encode([clip])
    for found in without["video"], without["encode"][0]:
        assert (
            found["status"] == UNAVAILABLE and Encoder.load(tiled.bundle, "cpu").manifest.no_video in found["message"]
        )


def test_a_video_goes_only_where_the_prompt_has_a_place_for_it(exported, drive, tmp_path):
    """Each of the two has one run of 24 placeholders, so only their kinds tell them apart."""
    encoder, media = Encoder.load(exported("qwen2-vl").bundle, "cpu"), [IMAGES[1], video(0, 1, size=(48, 32))]
    text, swapped = prompt_for(encoder, media), prompt_for(encoder, media[::-1])
    ids = encoder.prompt(text, encoder.encode(media)).input_ids[0].tolist()
    cases = [(media[::-1], text, "other kind"), (media[::-1], swapped, "or the reverse"), (media[:1], text, "but 1")]
    requests = [request_for(tmp_path, str(i), case[0], prompt=case[1], ids=ids) for i, case in enumerate(cases)]
    (answer,) = drive({"bundle": encoder.bundle.folder, "encode": requests})
    for (*_, cause), found in zip(cases, answer["encode"], strict=True):
        assert found["status"] == INVALID_ARGUMENT and cause in found["message"], found
