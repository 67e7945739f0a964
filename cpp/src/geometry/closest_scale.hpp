// The rule of Command A Vision and Llama 4.
#pragma once

#include "geometry/closest_ratio.hpp"

namespace vb {

// Take the grid that holds the image with the least to spare or, if none holds it, the one that shrinks it least.
// Stretch or pad the image to that grid, and add the whole image as a last tile if there are several.
class ClosestScale : public TiledRule {
 public:
  explicit ClosestScale(Record& settings)
      : TiledRule(settings), most_(settings["most"].positive(kLargestCount)), padded_(settings.flag("padded", false)) {
    require_square_tile();
  }

  PreprocessingPlan plan(Size image) const override {
    const auto cost = [&](Cut grid) {
      const double scale =
          std::min(ratio(grid.columns * tile.width, image.width), ratio(grid.rows * tile.height, image.height));
      return std::pair(scale < 1, scale < 1 ? -scale : scale);
    };
    const std::vector<Cut> grids = grids_of(1, most_);
    const Cut grid = *std::min_element(grids.begin(), grids.end(), [&](Cut a, Cut b) { return cost(a) < cost(b); });
    const Size canvas{grid.columns * tile.width, grid.rows * tile.height};
    const Resize resize = stretch(padded_ ? fitted(image, canvas) : canvas);
    const Pad pad{canvas, {}, /*centred=*/false};
    if (grid.rows * grid.columns == 1) return {{resize, pad, grid}};
    return {{resize, pad, grid, Restart{0, 0, image}, stretch(tile), Cut{}}, grid};
  }

  bool gives_one_item() const override { return most_ == 1; }

 private:
  Size fitted(Size image, Size canvas) const {
    const Size box{std::clamp(image.width, tile.width, canvas.width),
                   std::clamp(image.height, tile.height, canvas.height)};
    // The processor works in float32 if the image must shrink, and in float64 if not.
    const bool shrinks = box.width < image.width || box.height < image.height;
    const auto rounded = [&](double value) { return shrinks ? double(float(value)) : value; };
    const double across = rounded(ratio(box.width, image.width)), down = rounded(ratio(box.height, image.height));
    if (across < down) return {box.width, std::clamp(int64_t(rounded(image.height * across)), int64_t{1}, box.height)};
    return {std::clamp(int64_t(rounded(image.width * down)), int64_t{1}, box.width), box.height};
  }

  int64_t most_;
  bool padded_;
};

}  // namespace vb
