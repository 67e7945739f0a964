// The limits on the number of a video's frames, and on their times.
#pragma once

#include "bundle/video.hpp"
#include "error.hpp"

namespace vb {

inline void check_frame_count(size_t frames) {
  if (!frames) fail(VB_INVALID_ARGUMENT, "A video needs at least one frame.");
  if (frames > size_t(kMostFrames))
    fail(VB_INVALID_ARGUMENT, "That is ", frames, " frames, and a clip may have ", kMostFrames, ". Take fewer.");
}

inline void check_timestamps(const double* seconds, size_t frames) {
  constexpr double kMostSeconds = 24 * 3600;
  check_frame_count(frames);
  if (!seconds) fail(VB_INVALID_ARGUMENT, "Frames need their timestamps, in seconds.");
  bool sound = seconds[0] >= 0 && seconds[frames - 1] < kMostSeconds;
  for (size_t frame = 1; frame < frames; ++frame) sound &= seconds[frame] > seconds[frame - 1];
  if (!sound)
    fail(VB_INVALID_ARGUMENT, "A video's timestamps must rise, from 0 or more to under 86,400 seconds. ",
         "The LLM reads them as times within a recording, so count them from its start.");
}

}  // namespace vb
