#include "prompting/prompts.hpp"

#include "error.hpp"
#include "media/timestamps.hpp"
#include "prompting/video.hpp"
#include "strings.hpp"

namespace vb {
namespace {

constexpr size_t kMostTokens = 1 << 24;

// What Python's `\s` matches, beyond ASCII too.
bool starts_with_space(const std::string& text) {
  const auto byte = [&](size_t index) { return index < text.size() ? static_cast<unsigned char>(text[index]) : 0u; };
  const unsigned code = byte(0) < 0x80   ? byte(0)
                        : byte(0) < 0xe0 ? (byte(0) & 31) << 6 | (byte(1) & 63)
                        : byte(0) < 0xf0 ? (byte(0) & 15) << 12 | (byte(1) & 63) << 6 | (byte(2) & 63)
                                         : 0;
  return (code >= 9 && code <= 13) || (code >= 28 && code <= 32) || code == 0x85 || code == 0xa0 || code == 0x1680 ||
         (code >= 0x2000 && code <= 0x200a) || code == 0x2028 || code == 0x2029 || code == 0x202f || code == 0x205f ||
         code == 0x3000;
}

// A piece of the text around the images, as the layout's `spacing` has it.
std::string spaced(const Layout& layout, std::string piece) {
  if (layout.spacing == "trimmed")
    return piece.erase(piece.find_last_not_of(' ') + 1).erase(0, piece.find_first_not_of(' '));
  if (layout.spacing != "one_line") return piece;
  size_t first = piece.size(), last = piece.size();
  for (size_t at = 0, next; at < piece.size(); at = next) {
    for (next = at + 1; next < piece.size() && (piece[next] & 0xc0) == 0x80;) ++next;
    if (starts_with_space(piece.substr(at, next - at))) continue;
    if (first == piece.size()) first = at;
    last = next;
  }
  return replaced(replaced(piece.substr(first, last - first), "_", " "), "\n", " ");
}

// For an image, or one frame.
std::string picture_text(const Layout& layout, const std::string& placeholder, const vb_shape& shape) {
  if (!layout.tile || !shape.grid_rows) {
    const std::string placeholders = layout.line_break.empty() ? repeated(placeholder, shape.tokens)
                                                               : repeated(repeated(placeholder, shape.grid_columns),
                                                                          shape.grid_rows, layout.line_break);
    return replaced(layout.single, "{rows}", placeholders);
  }
  std::string result = layout.grid_start;
  for (size_t row = 1, number = 1; row <= shape.grid_rows; ++row) {
    if (row > 1) result += layout.row_separator;
    const std::string tile = replaced(*layout.tile, "{row}", std::to_string(row));
    for (size_t column = 1; column <= shape.grid_columns; ++column, ++number) {
      if (column > 1) result += layout.tile_separator;
      result += replaced(replaced(tile, "{column}", std::to_string(column)), "{number}", std::to_string(number));
    }
    result += layout.row_end;
  }
  const size_t tiles = shape.grid_rows * shape.grid_columns;
  const size_t in_tile = layout.uneven ? shape.tile_tokens : shape.tokens / (tiles + 1);
  const size_t in_overview = layout.uneven ? shape.tokens - tiles * in_tile : in_tile;
  const std::string grid = replaced(result, "{rows}", repeated(placeholder, in_tile));
  const std::string overview = replaced(layout.overview, "{rows}", repeated(placeholder, in_overview));
  return layout.overview_first ? overview + grid : grid + overview;
}

std::string media_text(const Text& text, const vb_media_shape& media) {
  check_shape(text, media);
  if (!media.frames) return picture_text(text.layout, text.placeholder, media.shape);
  const VideoLayout& video = *text.video;
  if (!video.as_image) return video_text(video, media);
  vb_shape frame = media.shape;
  frame.tokens /= media.frames;
  return video_text(video, media, picture_text(text.layout, video.placeholder, frame));
}

// The pieces of text around the markers. `are_videos` gets each marker's kind.
std::vector<std::string> split_at_markers(const Text& text, const std::string& prompt, std::vector<bool>& are_videos) {
  const std::string marker = text.video ? text.video->marker : "", wrapper = text.video ? text.video->wrapper : "";
  std::vector<std::string> pieces;
  for (const std::string& between_images : split(replaced(prompt, wrapper, marker), text.marker)) {
    const size_t first = pieces.size();
    for (const std::string& piece : split(between_images, marker)) {
      if (!pieces.empty()) are_videos.push_back(pieces.size() > first);
      pieces.push_back(piece);
    }
  }
  return pieces;
}

void require_tokenizer(const Text& text) {
  if (text.tokenizer.empty()) fail(VB_UNAVAILABLE, "This bundle has no tokenizer. Export it with one.");
}

bool has_first_token(const Text& text, const std::string& prompt) {
  return !text.first_token.empty() && prompt.compare(0, text.first_token.size(), text.first_token) == 0;
}

}  // namespace

bool needs_special_tokens(const Text& text, const std::string& expanded) {
  return text.layout.start.empty() && text.layout.after_images.empty() && !has_first_token(text, expanded);
}

void check_shape(const Text& text, const vb_media_shape& media) {
  const vb_shape& shape = media.shape;
  bool sound = shape.tokens && shape.tokens <= kMostTokens && shape.grid_rows <= kMostTokens &&
               shape.grid_columns <= kMostTokens && shape.grid_rows * shape.grid_columns <= kMostTokens;
  if (sound && text.layout.uneven && shape.grid_rows)
    sound =
        shape.tile_tokens && shape.tile_tokens <= kMostTokens &&
        shape.tile_tokens * shape.grid_rows * shape.grid_columns <= shape.tokens / std::max<size_t>(media.frames, 1);
  if (media.frames) {
    if (!text.video) fail(VB_UNAVAILABLE, "This shape is a video's, and this bundle takes none.");
    check_timestamps(media.timestamps, media.frames);
    const size_t newlines = text.video->newlines;
    sound &= shape.tokens > newlines && (shape.tokens - newlines) % item_count(*text.video, media) == 0;
  }
  if (!sound) fail(VB_INVALID_ARGUMENT, "A shape must be one that this encoder counted, or gave for a batch.");
}

std::string placeholder_text(const Text& text, const vb_media_shape& media) {
  require_tokenizer(text);
  return replaced(media_text(text, media), text.layout.fence + text.layout.fence, text.layout.fence);
}

std::string expand_prompt(const Text& text, const std::string& prompt, const Shapes& shapes) {
  require_tokenizer(text);
  const Layout& layout = text.layout;
  if (layout.place == "front") {
    const std::string piece = replaced(prompt, text.marker, "");
    return (has_first_token(text, piece) ? "" : layout.start) + layout.after_images + spaced(layout, piece) +
           layout.end;
  }
  const size_t count = shapes.size();
  std::vector<bool> are_videos;
  std::vector<std::string> pieces = split_at_markers(text, prompt, are_videos);
  if (are_videos.size() != count)
    fail(VB_INVALID_ARGUMENT, "The text has ", are_videos.size(), " ", text.marker,
         text.video ? " or " + text.video->marker : "", " placeholders, but ", count,
         text.video ? " images or videos" : " images", " were given.");
  for (size_t index = 0; index < count; ++index)
    if (are_videos[index] != (shapes[index].frames > 0))
      fail(VB_INVALID_ARGUMENT, "Marker ", index, " is for ", are_videos[index] ? "videos" : "images",
           ", and was given the other kind of shape.");
  std::string result = has_first_token(text, prompt) ? "" : layout.start;
  size_t counts[2] = {};  // images and videos are counted apart
  for (size_t index = 0; index <= count; ++index) {
    std::string piece = spaced(layout, pieces[index]);
    if (index < count && (!are_videos[index] || text.video->as_image))
      piece += replaced(layout.label, "{index}", std::to_string(counts[are_videos[index]]++));
    result += index < count ? piece + media_text(text, shapes[index]) : layout.after_images + piece + layout.end;
  }
  result = replaced(result, layout.fence + layout.fence, layout.fence);
  if (layout.spacing != "after_fence") return result;
  pieces = split(result, layout.fence);
  result = pieces[0];
  for (size_t index = 1; index < pieces.size(); ++index) {
    const std::string& piece = pieces[index];
    result += layout.fence + (piece.empty() || piece[0] == '<' || starts_with_space(piece) ? "" : " ") + piece;
  }
  return result;
}

}  // namespace vb
