// The manifest's account of how a video's frames are sized, and how they enter a prompt.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

struct Manifest;

// The most frames in one clip.
constexpr int64_t kMostFrames = 2048;

// The manifest's `text.video`.
struct VideoLayout {
  std::string marker, placeholder, start, item, separator, end, wrapper, time;
  std::string chat_template;  // empty if the usual template serves
  int64_t placeholder_id = 0;
  int64_t frames = 1;    // in one item
  int64_t newlines = 0;  // how many times `end` holds {row}
  double positions_per_second = 1;
  bool as_image = false;
  bool seconds_first = false;  // an item's time is rounded in seconds, and then scaled
};

// The manifest's `video`.
struct VideoSettings {
  std::shared_ptr<const Rule> geometry;  // the rule for one frame
  int64_t pooled_side = 0;               // 0 if a frame's embeddings are not resampled
  int64_t most_tokens = 0;               // 0 if there is no bound
};

// Each checks its part against the fields of `manifest` that describe images, which must have been read.
VideoLayout parse_video_layout(const Json& value, const Manifest& manifest);
VideoSettings parse_video_settings(const Json& value, const Manifest& manifest);

// Throws VB_UNAVAILABLE, with the manifest's reason, if the bundle takes no video.
void require_video(const Manifest& manifest);

}  // namespace vb
