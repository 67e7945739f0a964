// Puts images' and videos' embeddings in place of their placeholders, in the caller's memory.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "error.hpp"
#include "prompting/prompts.hpp"
#include "prompting/video.hpp"

namespace vb {
namespace {

constexpr float kFloat16Overflow = 65520;

template <class Element>
void write_as(const float* embedding, size_t count, void* buffer, size_t offset) {
  std::transform(embedding, embedding + count, static_cast<Element*>(buffer) + offset,
                 [](float value) { return Element(value); });
}

// An image's placeholders must be adjacent, or have between them only the separators that its own layout puts there.
// This runtime cannot tokenize a separator, so it checks only that each one has the same ids wherever it stands.
void check_places(const Text& text, const vb_stitch_arguments& given, const Shapes& shapes,
                  const std::vector<size_t>& slots) {
  std::map<std::string, std::vector<int64_t>> separators;
  const size_t* own = slots.data();
  for (size_t index = 0; index < shapes.size(); own += shapes[index++].shape.tokens) {
    const size_t tokens = shapes[index].shape.tokens;
    const bool is_video = shapes[index].frames;
    const int64_t id = is_video ? text.video->placeholder_id : text.placeholder_id;
    if (std::any_of(own, own + tokens, [&](size_t at) { return given.ids[at] != id; }))
      fail(VB_INVALID_ARGUMENT, "The ids have an image's placeholders where a video is, or the reverse. ",
           "Pass them in the order that the prompt has them.");
    if (own[tokens - 1] - own[0] < tokens) continue;
    const std::string& placeholder = is_video ? text.video->placeholder : text.placeholder;
    const std::string layout = text.tokenizer.empty() ? "" : placeholder_text(text, shapes[index]);
    size_t at = layout.find(placeholder);
    for (size_t token = 1; token < tokens; ++token) {
      const size_t start = at + placeholder.size();
      bool fits = at < layout.size() && (at = layout.find(placeholder, start)) < layout.size();
      const std::vector<int64_t> between(given.ids + own[token - 1] + 1, given.ids + own[token]);
      fits = fits && between.empty() == (at == start) &&
             separators.try_emplace(layout.substr(start, at - start), between).first->second == between;
      if (!fits)
        fail(VB_INVALID_ARGUMENT, is_video ? "Video " : "Image ", index,
             " does not fit its place in the ids, and would run past it. ",
             "Pass the images in the order that the prompt has them.");
    }
  }
}

}  // namespace

void stitch(const Manifest& manifest, const vb_stitch_arguments& given, const Shapes& shapes) {
  const Text& text = manifest.text;
  const Layout& layout = text.layout;
  const size_t hidden = manifest.hidden_size, layers = manifest.deepstack, length = given.length;
  const bool in_sequence = layout.place != "cross_attention";
  const size_t axes = layout.position_axes();
  if (length && !given.ids) fail(VB_INVALID_ARGUMENT, "The ids are null.");
  if (given.dtype < VB_FLOAT32 || given.dtype > VB_BFLOAT16)
    fail(VB_INVALID_ARGUMENT, "Unknown dtype ", given.dtype, ".");
  const auto type_of = [&](int64_t id) {
    return id == text.placeholder_id ? 1 : text.video && id == text.video->placeholder_id ? 2 : 0;
  };
  std::vector<size_t> slots;
  for (size_t at = 0; at < length; ++at)
    if (type_of(given.ids[at])) slots.push_back(at);
  size_t tokens = 0;
  for (const vb_media_shape& media : shapes) {
    check_shape(text, media);
    const size_t items = media.frames ? item_count(*text.video, media) : 1;
    const size_t rows = media.shape.grid_rows, columns = media.shape.grid_columns;
    if (axes > 1 &&
        (manifest.geometry->is_lined() ? rows * (columns + 1) + 2 : items * rows * columns) != media.shape.tokens)
      fail(VB_INVALID_ARGUMENT, "A shape's grid does not hold its tokens.");
    tokens += in_sequence ? media.shape.tokens : 1;
  }
  if (slots.size() != tokens)
    fail(VB_INVALID_ARGUMENT, "The ids have ", slots.size(), " image placeholders, but the images need ", tokens, ".");
  if (in_sequence) check_places(text, given, shapes, slots);
  const size_t values = in_sequence ? tokens * (1 + layers) * hidden : 0;
  require_room("rows", given.rows, given.rows_size, values);
  require_room("embeddings", given.embeddings, given.embeddings_capacity, in_sequence ? length * hidden : 0);
  require_room("deepstack", given.deepstack, given.deepstack_capacity, layers * length * hidden);
  if (given.positions || axes > 1 || layout.first_position)
    require_room("positions", given.positions, given.positions_capacity, axes * length);
  if (given.token_types || layout.attention == "images")
    require_room("token_types", given.token_types, given.token_types_capacity, length);
  if (given.dtype == VB_FLOAT16 &&
      !std::all_of(given.rows, given.rows + values, [](float value) { return std::abs(value) < kFloat16Overflow; }))
    fail(VB_NOT_FINITE, "The image's embeddings overflow float16. Run the LLM in bfloat16 or float32.");

  const auto write = given.dtype == VB_FLOAT32   ? write_as<float>
                     : given.dtype == VB_FLOAT16 ? write_as<Ort::Float16_t>
                                                 : write_as<Ort::BFloat16_t>;
  if (layers && length) std::memset(given.deepstack, 0, layers * length * hidden * (given.dtype == VB_FLOAT32 ? 4 : 2));
  const float* embedding = given.rows;
  const size_t* own = slots.data();
  for (auto media = shapes.begin(); in_sequence && media < shapes.end(); own += media++->shape.tokens)
    for (size_t layer = 0; layer <= layers; ++layer)
      for (size_t token = 0; token < media->shape.tokens; ++token, embedding += hidden)
        write(embedding, hidden, layer ? given.deepstack : given.embeddings,
              ((layer ? layer - 1 : 0) * length + own[token]) * hidden);
  for (size_t at = 0; text.end_token && at < length; ++at)
    if (given.ids[at] == text.end_token->id)
      write(text.end_token->embedding.data(), hidden, given.embeddings, at * hidden);
  if (given.positions) write_positions(text, shapes, slots, length, given.positions);
  for (size_t at = 0; given.token_types && at < length; ++at)
    given.token_types[at] = layout.attention == "images" ? type_of(given.ids[at]) : 0;
}

}  // namespace vb
