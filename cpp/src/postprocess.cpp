#include "postprocess.hpp"

#include <algorithm>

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

}  // namespace

float* postprocess(const PreprocessingPlan& plan, const float* tiles, int64_t hidden, float* target) {
  if (!plan.unpadding) return std::copy_n(tiles, plan.tokens * hidden, target);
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
      const float *a = embedding_at(y.before, x.before), *b = embedding_at(y.after, x.before);
      const float *c = embedding_at(y.before, x.after), *d = embedding_at(y.after, x.after);
      for (int64_t at = 0; at < hidden; ++at) *target++ = x.mix(y.mix(a[at], b[at]), y.mix(c[at], d[at]));
    }
    target = std::copy_n(tiles + places * hidden, hidden, target);  // the newline's embedding
  }
  return target;
}

}  // namespace vb
