// The rule of LFM2-VL.
#pragma once

#include "geometry/closest_ratio.hpp"
#include "geometry/views.hpp"

namespace vb {

// Keep a small image's proportions. Cut a large one into square tiles, and add it whole as a small one would be.
class Adaptive : public ViewsRule {
 public:
  explicit Adaptive(Record& settings)
      : ViewsRule(settings),
        least_(settings["least"].positive()),
        most_(settings["most"].positive()),
        limit_(settings["limit"].positive()),
        side_(settings["side"].positive(kLargestCount)),
        most_tiles_(settings["most_tiles"].positive(kLargestCount)),
        split_above_(settings["split_above"].positive(kLargestCeiling)),
        overview_(settings.flag("overview", true)) {
    if (const auto merge = settings.optional("merge")) merge_ = merge->positive(kLargestCount);
    if (limit_ < std::max(most_, most_tiles_ > 1 ? side_ * side_ : 0))
      invalid("geometry.limit must hold the whole image and a tile");
  }

  PreprocessingPlan plan(Size image) const override {
    const int64_t edge = tile.width;
    const auto in_patches = [&](int64_t length) {
      return std::max(rounded(ratio(length, edge)) * edge, edge / merge_);
    };
    const bool split = most_tiles_ > 1 && in_patches(image.width) * in_patches(image.height) > split_above_;
    PreprocessingPlan plan = empty_plan();
    if (split) {
      plan.grid = closest_of(grids_of(2, most_tiles_), image, side_ * side_ * tile.area());
      add_views(plan, image, {side_, side_}, plan.grid);
    }
    // The processor pads all of an image's views to one length, and fails if the whole image is longer.
    if (!split || overview_) add_views(plan, image, whole(image, split ? std::max(most_, side_ * side_) : limit_));
    return plan;
  }

 private:
  Cut whole(Size image, int64_t limit) const {
    const int64_t edge = tile.width;
    const auto each = [&](const auto& count) {
      return Cut{std::max<int64_t>(count(image.height), 1), std::max<int64_t>(count(image.width), 1)};
    };
    Cut view = each([&](int64_t length) { return rounded(ratio(length, edge)); });
    if (view.rows * view.columns > most_) {
      const double excess = std::sqrt(ratio(image.area(), most_ * tile.area()));
      view = each([&](int64_t length) { return int64_t(std::floor(length / excess / edge)); });
    } else if (view.rows * view.columns < least_) {
      const double lack = std::sqrt(ratio(least_ * tile.area(), image.area()));
      view = each([&](int64_t length) { return int64_t(std::ceil(length * lack / edge)); });
    }
    if (view.rows * view.columns > limit)
      too_thin(image, "which takes up to " + std::to_string(limit) + " tokens in one view");
    return view;
  }

  int64_t least_, most_, limit_, side_, most_tiles_, split_above_, merge_ = 2;
  bool overview_;
};

}  // namespace vb
