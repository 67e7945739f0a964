// Puts images' embeddings in place of their placeholders, in the caller's memory.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "error.hpp"
#include "prompting/prompts.hpp"

namespace vb {
namespace {

constexpr float kFloat16Overflow = 65520;

template <class Element>
void write_as(const float* embedding, size_t count, void* buffer, size_t offset) {
  std::transform(embedding, embedding + count, static_cast<Element*>(buffer) + offset,
                 [](float value) { return Element(value); });
}

void write_positions(const Layout& layout, const vb_stitch_arguments& given, const std::vector<size_t>& slots) {
  const size_t length = given.length;
  if (layout.positions == "flat") {
    for (size_t at = 0; at < length; ++at) given.positions[at] = layout.first_position + int64_t(at);
    return;
  }
  // All of an image's embeddings start from one position, and the text goes on after its longer edge.
  int64_t position = layout.first_position;
  const vb_shape* image = given.shapes;
  for (size_t at = 0, slot = 0, token = 0; at < length; ++at) {
    const bool inside = slot < slots.size() && slots[slot] == at;
    given.positions[at] = position;
    given.positions[length + at] = position + int64_t(inside ? token / image->grid_columns : 0);
    given.positions[2 * length + at] = position + int64_t(inside ? token % image->grid_columns : 0);
    if (!inside) {
      ++position;
    } else if (++slot, ++token == image->tokens) {
      position += int64_t(std::max(image->grid_rows, image->grid_columns));
      token = 0;
      ++image;
    }
  }
}

// An image's placeholders must be adjacent, or have between them only the separators that its own layout puts there.
// This runtime cannot tokenize a separator, so it checks only that each one has the same ids wherever it stands.
void check_places(const Text& text, const vb_stitch_arguments& given, const std::vector<size_t>& slots) {
  std::map<std::string, std::vector<int64_t>> separators;
  const size_t* own = slots.data();
  for (size_t index = 0; index < given.count; own += given.shapes[index++].tokens) {
    const size_t tokens = given.shapes[index].tokens;
    if (own[tokens - 1] - own[0] < tokens) continue;
    const std::string layout = text.tokenizer.empty() ? "" : placeholder_text(text, given.shapes[index]);
    size_t at = layout.find(text.placeholder);
    for (size_t token = 1; token < tokens; ++token) {
      const size_t start = at + text.placeholder.size();
      bool fits = at < layout.size() && (at = layout.find(text.placeholder, start)) < layout.size();
      const std::vector<int64_t> between(given.ids + own[token - 1] + 1, given.ids + own[token]);
      fits = fits && between.empty() == (at == start) &&
             separators.try_emplace(layout.substr(start, at - start), between).first->second == between;
      if (!fits)
        fail(VB_INVALID_ARGUMENT, "Image ", index, " does not fit its place in the ids, and would run past it. ",
             "Pass the images in the order that the prompt has them.");
    }
  }
}

}  // namespace

void stitch(const Manifest& manifest, const vb_stitch_arguments& given) {
  const Layout& layout = manifest.text.layout;
  const size_t hidden = manifest.hidden_size, layers = manifest.deepstack, length = given.length;
  const bool in_sequence = layout.place != "cross_attention", mrope = layout.positions == "mrope";
  if ((length && !given.ids) || (given.count && !given.shapes))
    fail(VB_INVALID_ARGUMENT, "The ids or the shapes are null.");
  if (given.dtype < VB_FLOAT32 || given.dtype > VB_BFLOAT16)
    fail(VB_INVALID_ARGUMENT, "Unknown dtype ", given.dtype, ".");
  std::vector<size_t> slots;
  for (size_t at = 0; at < length; ++at)
    if (given.ids[at] == manifest.text.placeholder_id) slots.push_back(at);
  size_t tokens = 0;
  for (const vb_shape* image = given.shapes; image < given.shapes + given.count; ++image) {
    check_shape(*image);
    if (mrope && image->grid_rows * image->grid_columns != image->tokens)
      fail(VB_INVALID_ARGUMENT, "A shape's grid does not hold its tokens.");
    tokens += in_sequence ? image->tokens : 1;
  }
  if (slots.size() != tokens)
    fail(VB_INVALID_ARGUMENT, "The ids have ", slots.size(), " image placeholders, but the images need ", tokens, ".");
  if (in_sequence) check_places(manifest.text, given, slots);
  const size_t values = in_sequence ? tokens * (1 + layers) * hidden : 0;
  require_room("rows", given.rows, given.rows_size, values);
  require_room("embeddings", given.embeddings, given.embeddings_capacity, in_sequence ? length * hidden : 0);
  require_room("deepstack", given.deepstack, given.deepstack_capacity, layers * length * hidden);
  if (given.positions || mrope || layout.first_position)
    require_room("positions", given.positions, given.positions_capacity, (mrope ? 3 : 1) * length);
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
  for (const vb_shape* image = given.shapes; in_sequence && image < given.shapes + given.count; own += image++->tokens)
    for (size_t layer = 0; layer <= layers; ++layer)
      for (size_t token = 0; token < image->tokens; ++token, embedding += hidden)
        write(embedding, hidden, layer ? given.deepstack : given.embeddings,
              ((layer ? layer - 1 : 0) * length + own[token]) * hidden);
  if (given.positions) write_positions(layout, given, slots);
  for (size_t at = 0; given.token_types && at < length; ++at)
    given.token_types[at] = layout.attention == "images" && given.ids[at] == manifest.text.placeholder_id;
}

}  // namespace vb
