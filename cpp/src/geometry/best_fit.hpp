// The rule of LLaVA-NeXT and LLaVA-OneVision, which they call AnyRes.
#pragma once

#include "geometry/fixed_size.hpp"

namespace vb {

// Fit the image into the canvas that keeps most of it, cut that into tiles, and add the whole image. Each tile's last
// embedding is the model's newline.
class BestFit : public TiledRule {
 public:
  explicit BestFit(Record& settings) : TiledRule(settings), truncates_(settings.flag("truncates", false)) {
    for (const Json& canvas : settings["canvases"].list(1)) {
      const Size size = canvases_.emplace_back(canvas.size());
      if (size.width % tile.width || size.height % tile.height) invalid("geometry.canvases must be whole tiles");
    }
    if (const auto most = settings.nullable("most_tiles")) most_tiles_ = most->positive();
    if (const auto several = settings.nullable("several")) {
      Record nested(*several);
      nested.one_of("rule", {"fixed"});
      several_.emplace(nested);
      nested.finish();
      if (!(several_->tile == tile) || several_->filter != filter)
        invalid("geometry.several must have the same tile and filter as the geometry");
    }
  }

  PreprocessingPlan plan(Size image) const override {
    auto merit = [&](Size canvas) {
      const double scale = std::min(ratio(canvas.width, image.width), ratio(canvas.height, image.height));
      return std::pair(std::min(int64_t(image.width * scale) * int64_t(image.height * scale), image.area()),
                       -canvas.area());
    };
    const Size canvas =
        *std::max_element(canvases_.begin(), canvases_.end(), [&](Size a, Size b) { return merit(a) < merit(b); });
    const double across = ratio(canvas.width, image.width), down = ratio(canvas.height, image.height);
    Size size = canvas;
    if (across < down)
      size.height = std::min(int64_t(std::ceil(image.height * across)), canvas.height);
    else
      size.width = std::min(int64_t(std::ceil(image.width * down)), canvas.width);
    const Cut grid{canvas.height / tile.height, canvas.width / tile.width};
    return {{stretch(size), Pad{canvas, {}}, grid, Restart{0, 0, image}, stretch(tile), Cut{}},
            grid,
            false,
            unpadding(image, grid)};
  }

  int64_t newline_embeddings() const override { return 1; }

  const Rule& among_others() const override {
    if (several_) return *several_;
    return *this;
  }

  void accept_output(int64_t embeddings_per_item) override {
    require_fixed_output(embeddings_per_item);
    side_ = int64_t(std::sqrt(double(embeddings_per_item - 1)));
    if (!side_ || side_ * side_ + 1 != embeddings_per_item)
      invalid("the output must have a square of embeddings and a newline for each tile");
  }

 private:
  // Embeddings are resampled only if that shrinks each edge by more than this.
  static constexpr double kWorthShrinking = 1.1;

  // Python's `//`, which can be one under the floor of the rounded quotient.
  static int64_t floor_divide(double top, double bottom) {
    return std::llround((top - std::fmod(top, bottom)) / bottom);
  }

  Unpadding unpadding(Size image, Cut grid) const {
    Unpadding kept{side_, 0, 0, grid.rows * side_, grid.columns * side_};
    auto whole_part = [&](double value) { return int64_t(truncates_ ? value : std::nearbyint(value * 1e7) / 1e7); };
    if (ratio(image.width, image.height) > ratio(kept.columns, kept.rows))
      kept.top = (kept.rows - whole_part(image.height * ratio(kept.columns, image.width))) / 2;
    else
      kept.left = (kept.columns - whole_part(image.width * ratio(kept.rows, image.height))) / 2;
    kept.rows -= 2 * kept.top;
    kept.columns -= 2 * kept.left;
    const double excess = most_tiles_ ? std::sqrt(ratio(kept.rows * kept.columns, most_tiles_ * side_ * side_)) : 0;
    if (excess > kWorthShrinking) {
      kept.rows = floor_divide(kept.rows, excess);
      kept.columns = floor_divide(kept.columns, excess);
    }
    return kept;
  }

  bool truncates_;
  std::vector<Size> canvases_;
  int64_t most_tiles_ = 0;  // 0 if embeddings are never resampled
  std::optional<FixedSize> several_;
  int64_t side_ = 0;  // embeddings along a tile's edge
};

}  // namespace vb
