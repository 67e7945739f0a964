// The rule of MiniCPM-V.
#pragma once

#include "geometry/views.hpp"

namespace vb {

// Cut a large image into equal tiles, and scale each of them and the whole image to about one area.
class Slices : public ViewsRule {
 public:
  explicit Slices(Record& settings)
      : ViewsRule(settings),
        resolution_(settings["resolution"].positive()),
        most_(settings["most"].positive(kLargestCount)),
        ratio_limit_(settings["ratio_limit"].positive()) {}

  PreprocessingPlan plan(Size image) const override {
    if (ratio(longer(image), shorter(image)) > double(ratio_limit_))
      too_thin(image, "which takes proportions of up to " + std::to_string(ratio_limit_) + " to 1");
    PreprocessingPlan plan = empty_plan();
    plan.overview_first = true;
    if (const int64_t wanted = std::min(ceiling(image.area(), resolution_ * resolution_), most_); wanted > 1) {
      plan.grid = best_grid(image, wanted);
      const auto part = [](int64_t length, int64_t parts) {
        return std::max<int64_t>(rounded(ratio(length, parts)), 1);
      };
      add_views(plan, image, scaled({part(image.width, plan.grid.columns), part(image.height, plan.grid.rows)}),
                plan.grid);
    }
    add_views(plan, image, scaled(image));
    return plan;
  }

 private:
  Cut best_grid(Size image, int64_t wanted) const {
    double nearest = INFINITY;
    Cut grid;
    for (int64_t count = std::max<int64_t>(wanted - 1, 2); count <= std::min(wanted + 1, most_); ++count) {
      for (int64_t rows = 1; rows <= count; ++rows) {
        if (count % rows) continue;
        const double distance =
            std::abs(std::log(ratio(image.width, image.height)) - std::log(ratio(count / rows, rows)));
        if (distance < nearest || (distance == nearest && rows > grid.rows)) {
          nearest = distance;
          grid = {rows, count / rows};
        }
      }
    }
    return grid;
  }

  Cut scaled(Size size) const {
    const double aspect = ratio(size.width, size.height);
    const auto height = int64_t(double(resolution_) / std::sqrt(aspect)), width = int64_t(double(height) * aspect);
    return {std::max<int64_t>(rounded(ratio(height, tile.height)), 1),
            std::max<int64_t>(rounded(ratio(width, tile.width)), 1)};
  }

  int64_t resolution_, most_, ratio_limit_;
};

}  // namespace vb
