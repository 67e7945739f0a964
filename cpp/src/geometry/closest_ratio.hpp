// The rule of InternVL.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Stretch to the grid of tiles whose proportions are nearest, and add the whole image as a last tile.
class ClosestRatio : public TiledRule {
 public:
  explicit ClosestRatio(Record& settings)
      : TiledRule(settings),
        fewest_(settings["fewest"].positive(kLargestCount)),
        most_(settings["most"].positive(kLargestCount)) {}

  PreprocessingPlan plan(Size image) const override {
    double nearest = INFINITY;
    Cut grid;
    for (int64_t count = fewest_; count <= most_; ++count) {
      for (int64_t across = 1; across <= count; ++across) {
        if (count % across) continue;
        const double distance = std::abs(ratio(image.width, image.height) - ratio(across, count / across));
        if (distance < nearest || (distance == nearest && 2 * image.area() > tile.area() * count)) {
          nearest = distance;
          grid = {count / across, across};
        }
      }
    }
    if (grid.rows * grid.columns == 1) return {{stretch(tile), Cut{}}};
    const Size canvas{grid.columns * tile.width, grid.rows * tile.height};
    return {{stretch(canvas), grid, Restart{0, 0, image}, stretch(tile), Cut{}}, grid};
  }

  bool gives_one_item() const override { return most_ == 1; }

 private:
  int64_t fewest_, most_;
};

}  // namespace vb
