// The rule of Gemma 4.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Scale up or down to as many whole merged patches as fit a budget.
class Filled : public NativeRule {
 public:
  explicit Filled(Record& settings) : NativeRule(settings), budget_(settings["cells"].positive()) {
    for (const Json& budget : settings.list("budgets")) budget.positive();  // only Python uses them
    require_square_tile();
  }

  PreprocessingPlan plan(Size image) const override {
    const int64_t side = tile.width;
    const double scale = std::sqrt(ratio(budget_ * side * side, image.area()));
    const auto columns = int64_t(scale * image.width / side), rows = int64_t(scale * image.height / side);
    if (!rows) return stretched_to(std::min(image.width / image.height, budget_), 1);
    if (!columns) return stretched_to(1, std::min(image.height / image.width, budget_));
    return stretched_to(columns, rows);
  }

 private:
  int64_t budget_;  // in merged patches
};

}  // namespace vb
