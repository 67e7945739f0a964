// The text that replaces a video's marker, with its frames' times and numbers.
#pragma once

#include "bundle/video.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

// How many frames, or pairs of frames, the video has.
inline size_t item_count(const VideoLayout& layout, const vb_media_shape& video) {
  return ceiling(video.frames, layout.frames);
}

// The shape must have passed check_shape.
// `frame_text` replaces each item's {rows}, if that is more than its placeholders.
std::string video_text(const VideoLayout& layout, const vb_media_shape& video, const std::string& frame_text = "");

}  // namespace vb
