"""Frames, times and rates equal torchcodec's, as transformers calls it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from clips import clip, moving, varieties

from visionbridge.runtime.media.video import VideoFile

pytestmark = pytest.mark.peers

# torchcodec gives other frames than a plain decoding for B-frames in AVI, and fails on a size that changes.
UNLIKE = {"h264.avi", "open GOP in AVI", "MPEG-4 B-frames in AVI", "audio first in AVI", "changing size"}
CLIPS = {name: make for name, make in varieties().items() if name not in UNLIKE} | {
    **{f"turned by {turn}": lambda turn=turn: clip(rotation=turn) for turn in (90, 180, 270)},
    "1080p": lambda: clip(None, moving(6, (1920, 1080)), colour=("ITU709", "MPEG")),
}
ORACLE = """
import sys
import numpy as np
from torchcodec.decoders import VideoDecoder
for path in sys.argv[1:]:
    decoder = VideoDecoder(path, seek_mode="exact", num_ffmpeg_threads=0)
    batch = decoder.get_frames_at(list(range(decoder.metadata.num_frames)))
    np.savez(path + ".npz", frames=batch.data.permute(0, 2, 3, 1), times=batch.pts_seconds,
             fps=decoder.metadata.average_fps, duration=decoder.metadata.duration_seconds)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The clips, and what torchcodec makes of them in a process of its own, which has another FFmpeg than PyAV's."""
    folder = tmp_path_factory.mktemp("clips")
    for name, make in CLIPS.items():
        (folder / name).write_bytes(make())
    paths = {"PYTHONPATH": os.environ["TORCHCODEC_FOLDER"], "LD_LIBRARY_PATH": f"{os.environ['FFMPEG_FOLDER']}/lib"}
    subprocess.run([sys.executable, "-c", ORACLE, *CLIPS], cwd=folder, env=os.environ | paths, check=True)
    return folder


@pytest.mark.parametrize("name", CLIPS)
def test_equal_to_torchcodec(folder, name):
    theirs = np.load(folder / f"{name}.npz")
    with VideoFile(folder / name) as video:
        assert (video.fps, video.duration) == (theirs["fps"], theirs["duration"])
        np.testing.assert_allclose(video.times, theirs["times"] - theirs["times"][0], atol=1e-9)
        for step in 1, 7:
            ours = np.stack(list(video.frames(range(0, len(video.times), step))))
            np.testing.assert_array_equal(ours, theirs["frames"][::step])
