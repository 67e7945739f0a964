// The positions of a prompt's tokens: one axis, or M-RoPE's time, row and column.
#include "prompting/prompts.hpp"
#include "prompting/video.hpp"

namespace vb {
namespace {

// The position in time of a video's item. The arithmetic is in float32, as the model rounds it.
int64_t item_time(const VideoLayout& layout, const vb_media_shape& video, size_t item) {
  if (layout.time != "seconds") return int64_t(item);
  const size_t last = video.frames - 1;
  const double rate = last ? double(last) / (video.timestamps[last] - video.timestamps[0]) : 1;
  const float step = float(double(layout.frames) / rate), scale = float(layout.positions_per_second);
  return int64_t(layout.seconds_first ? float(item) * step * scale : float(item) * (step * scale));
}

}  // namespace

void write_positions(const Text& text, const Shapes& shapes, const std::vector<size_t>& slots, size_t length,
                     int64_t* positions) {
  int64_t position = text.layout.first_position;
  if (text.layout.positions == "flat") {
    for (size_t at = 0; at < length; ++at) positions[at] = position++;
    return;
  }
  size_t at = 0;
  const auto write = [&](int64_t time, int64_t row, int64_t column) {
    positions[at] = position + time;
    positions[length + at] = position + row;
    positions[2 * length + at++] = position + column;
  };
  const auto write_text_up_to = [&](size_t end) {
    for (; at < end; ++position) write(0, 0, 0);
  };
  // A span is an image, a video, or an item that is placed as an image is. All of its embeddings start from one
  // position, and the text goes on after its longest axis.
  const size_t* slot = slots.data();
  for (const vb_media_shape& media : shapes) {
    const size_t tokens = media.shape.tokens, rows = media.shape.grid_rows, columns = media.shape.grid_columns;
    const size_t per_item = rows * columns, span = media.frames && text.video->time != "separate" ? tokens : per_item;
    for (size_t token = 0; token < tokens; ++token) {
      write_text_up_to(*slot++);
      const int64_t time = media.frames ? item_time(*text.video, media, token % span / per_item) : 0;
      write(time, token % per_item / columns, token % columns);
      if ((token + 1) % span == 0) position += std::max({int64_t(rows), int64_t(columns), time + 1});
    }
  }
  write_text_up_to(length);
}

}  // namespace vb
