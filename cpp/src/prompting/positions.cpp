// The positions of a prompt's tokens: one axis, M-RoPE's three, or XD-RoPE's four.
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

// Four axes that are all flat, except that in an image's lines the last three are column, row and image.
void write_within_images(int64_t first, const Shapes& shapes, const size_t* slot, size_t length, int64_t* positions) {
  for (size_t at = 0; at < 4 * length; ++at) positions[at] = first + int64_t(at % length);
  for (size_t number = 0; number < shapes.size(); slot += shapes[number++].shape.tokens) {
    const size_t line = shapes[number].shape.grid_columns + 1;
    for (size_t token = 0; token + 2 < shapes[number].shape.tokens; ++token) {
      int64_t* own = positions + slot[token + 1];
      own[length] = int64_t(token % line);
      own[2 * length] = int64_t(token / line);
      own[3 * length] = int64_t(number);
    }
  }
}

}  // namespace

void write_positions(const Text& text, const Shapes& shapes, const std::vector<size_t>& slots, size_t length,
                     int64_t* positions) {
  int64_t position = text.layout.first_position;
  if (text.layout.positions == "flat") {
    for (size_t at = 0; at < length; ++at) positions[at] = position++;
    return;
  }
  if (text.layout.positions == "xdrope") return write_within_images(position, shapes, slots.data(), length, positions);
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
