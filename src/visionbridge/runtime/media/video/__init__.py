"""From a video file to upright RGB frames with their true times. PyAV is imported only when a file is opened."""

from visionbridge.runtime.media.video.containers import SUFFIXES, is_video
from visionbridge.runtime.media.video.file import VideoFile, load_video

__all__ = ["SUFFIXES", "VideoFile", "is_video", "load_video"]
