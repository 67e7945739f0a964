#include "postprocess.hpp"

#include <algorithm>

#include "bundle/manifest.hpp"

namespace vb {
namespace {

// The two neighbours that a resampled position lies between, for bilinear interpolation with no antialiasing.
struct Between {
  Between(int64_t index, int64_t old_length, int64_t length) {
    const float place = std::max((float(index) + 0.5f) * float(double(old_length) / double(length)) - 0.5f, 0.0f);
    before = std::min(int64_t(place), old_length - 1);
    after = std::min(before + 1, old_length - 1);
    share = place - float(before);
  }
  float mix(float first, float second) const { return first + (second - first) * share; }

  int64_t before, after;
  float share;
};

// Writes the embedding at a place between four of those that `embedding_at` gives by row and column.
template <class Lookup>
float* interpolate(const Lookup& embedding_at, const Between& y, const Between& x, int64_t hidden, float* target) {
  const float *a = embedding_at(y.before, x.before), *b = embedding_at(y.after, x.before);
  const float *c = embedding_at(y.before, x.after), *d = embedding_at(y.after, x.after);
  for (int64_t at = 0; at < hidden; ++at) *target++ = x.mix(y.mix(a[at], b[at]), y.mix(c[at], d[at]));
  return target;
}

float* pool(const float* square, int64_t side, int64_t pooled_side, int64_t hidden, float* target) {
  const auto embedding_at = [&](int64_t row, int64_t column) { return square + (row * side + column) * hidden; };
  for (int64_t row = 0; row < pooled_side; ++row)
    for (int64_t column = 0; column < pooled_side; ++column)
      target = interpolate(embedding_at, {row, side, pooled_side}, {column, side, pooled_side}, hidden, target);
  return target;
}

// Each DeepStack layer holds all the items in turn. Where each item ends in the model's newline, only the last keeps
// it.
float* join(const Manifest& manifest, const Clip& clip, const float* items, float* target) {
  const int64_t hidden = manifest.hidden_size, layers = 1 + manifest.deepstack,
                pooled_side = manifest.video->pooled_side;
  const int64_t newline = manifest.geometry->newline_embeddings() * hidden, values = clip.places * hidden + newline;
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (int64_t item = 0; item < clip.items; ++item) {
      const float* own = items + (item * layers + layer) * values;
      target = pooled_side ? pool(own, int64_t(std::sqrt(double(clip.places))), pooled_side, hidden, target)
                           : std::copy_n(own, clip.places * hidden, target);
    }
  }
  return std::copy_n(items + clip.items * layers * values - newline, newline, target);
}

bool has_layers_in_tiles(const Manifest& manifest, const PreprocessingPlan& plan) {
  return manifest.deepstack && !plan.native && plan.tiles > 1;
}

// The graph gives each tile's DeepStack layers in turn, and the LLM takes each layer's tiles in turn.
float* by_layer(const Manifest& manifest, int64_t count, const float* tiles, float* target) {
  const int64_t layers = 1 + manifest.deepstack, values = manifest.embeddings_per_item * manifest.hidden_size;
  for (int64_t layer = 0; layer < layers; ++layer)
    for (int64_t tile = 0; tile < count; ++tile)
      target = std::copy_n(tiles + (tile * layers + layer) * values, values, target);
  return target;
}

// Where each view ends in the model's newline, the tiles' are dropped.
float* order_views(const Manifest& manifest, const PreprocessingPlan& plan, const float* views, float* target) {
  const int64_t hidden = manifest.hidden_size, count = plan.grid.rows * plan.grid.columns;
  const int64_t kept = plan.tile_tokens * hidden, stride = kept + manifest.geometry->newline_embeddings() * hidden;
  const int64_t frames = plan.clip ? plan.clip->items : 1, overview = plan.tokens / frames * hidden - count * kept;
  for (int64_t frame = 0; frame < frames; ++frame) {
    std::copy_n(views + count * stride, overview, target + (plan.overview_first ? 0 : count * kept));
    for (int64_t tile = 0; tile < count; ++tile)
      std::copy_n(views + tile * stride, kept, target + (plan.overview_first ? overview : 0) + tile * kept);
    views += count * stride + overview;
    target += count * kept + overview;
  }
  return target;
}

// The graph gives the merged patches' embeddings, and then the opening, the newline and the closing.
float* in_lines(Cut grid, int64_t hidden, const float* picture, float* target) {
  const int64_t line = grid.columns * hidden;
  const float* marks = picture + grid.rows * line;
  target = std::copy_n(marks, hidden, target);
  for (int64_t row = 0; row < grid.rows; ++row)
    target = std::copy_n(marks + hidden, hidden, std::copy_n(picture + row * line, line, target));
  return std::copy_n(marks + 2 * hidden, hidden, target);
}

}  // namespace

bool needs_postprocess(const Manifest& manifest, const PreprocessingPlan& plan) {
  if (plan.tile_tokens) return plan.overview_first || manifest.geometry->newline_embeddings();
  if (manifest.geometry->is_lined()) return true;
  if (!plan.clip) return plan.unpadding || has_layers_in_tiles(manifest, plan);
  return manifest.deepstack || manifest.video->pooled_side || manifest.geometry->newline_embeddings();
}

float* postprocess(const Manifest& manifest, const PreprocessingPlan& plan, const float* tiles, float* target) {
  const int64_t hidden = manifest.hidden_size;
  if (manifest.geometry->is_lined()) return in_lines(plan.grid, hidden, tiles, target);
  if (plan.tile_tokens) return order_views(manifest, plan, tiles, target);
  if (plan.clip) return join(manifest, *plan.clip, tiles, target);
  if (has_layers_in_tiles(manifest, plan)) return by_layer(manifest, plan.tiles, tiles, target);
  if (!plan.unpadding) return std::copy_n(tiles, plan.tokens * (1 + manifest.deepstack) * hidden, target);
  const Unpadding& kept = *plan.unpadding;
  const int64_t side = kept.side, places = side * side, tile_values = (places + 1) * hidden;
  auto embedding_at = [&](int64_t row, int64_t column) {
    const int64_t y = row + kept.top, x = column + kept.left;
    return tiles + (y / side * plan.grid.columns + x / side) * tile_values + (y % side * side + x % side) * hidden;
  };
  target = std::copy_n(tiles + (plan.tiles - 1) * tile_values, places * hidden, target);
  for (int64_t row = 0; row < kept.rows; ++row) {
    const Between y(row, plan.grid.rows * side - 2 * kept.top, kept.rows);
    for (int64_t column = 0; column < kept.columns; ++column) {
      const Between x(column, plan.grid.columns * side - 2 * kept.left, kept.columns);
      target = interpolate(embedding_at, y, x, hidden, target);
    }
    target = std::copy_n(tiles + places * hidden, hidden, target);  // the newline's embedding
  }
  return target;
}

}  // namespace vb
