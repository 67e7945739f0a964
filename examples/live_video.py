"""Describes what a camera sees, over and over. Only the newest frame of each window goes through the tower.

python examples/live_video.py BUNDLE /dev/video0    or a stream's address, or a file
"""

import sys
from collections import deque

import av

from visionbridge import Encoder, Video
from visionbridge.integrations.transformers import chat, load_llm

WINDOW, SECONDS_APART = 8, 1.0

encoder = Encoder.load(sys.argv[1])
llm = load_llm(encoder)
frames, times, start = deque(maxlen=WINDOW), deque(maxlen=WINDOW), None
with av.open(sys.argv[2]) as camera:
    for frame in camera.decode(video=0):
        start = frame.time if start is None else start
        if times and frame.time - start < times[-1] + SECONDS_APART:
            continue
        frames.append(frame.to_ndarray(format="rgb24"))
        times.append(frame.time - start)
        # The LLM reads times within the window, which therefore start again from 0. The cache goes by pixels alone.
        features = encoder.encode([Video(list(frames), timestamps=[time - times[0] for time in times])])
        print(f"{times[-1]:.0f} s:", chat(llm, encoder, "What is happening?", features, max_new_tokens=24), flush=True)
