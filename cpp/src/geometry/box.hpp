// The rule of Pixtral and Mistral 3.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Shrink to fit a box, and round each edge up to whole merged patches.
class Box : public NativeRule {
 public:
  explicit Box(Record& settings) : NativeRule(settings) {
    const std::vector<Json> edges = settings["box"].list(2, 2);
    box_ = {edges[0].positive(kLargestCeiling), edges[1].positive(kLargestCeiling)};
  }

  PreprocessingPlan plan(Size image) const override {
    const double excess = std::max({ratio(image.width, box_.width), ratio(image.height, box_.height), 1.0});
    const Size size{int64_t(image.width / excess), int64_t(image.height / excess)};
    if (!size.area()) too_thin(image, "which would shrink its short edge to nothing");
    return stretched_to(ceiling(size.width, tile.width), ceiling(size.height, tile.height));
  }

 private:
  Size box_;
};

}  // namespace vb
