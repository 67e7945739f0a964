// What the rules share that make views of different sizes: a grid of tiles, and the whole image beside them.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Each view is a picture for a native tower, which gives an embedding for each of its merged patches.
class ViewsRule : public NativeRule {
 public:
  explicit ViewsRule(Record& settings) : NativeRule(settings) { require_square_tile(); }

  bool has_views() const final { return true; }
  bool gives_one_item() const final { return false; }

  void accept_output(int64_t embeddings_per_item) final {
    if (embeddings_per_item != kDynamic)
      invalid("the output must have an embedding for each merged patch under this rule");
  }

 protected:
  // A plan with no steps yet. They must make any tiles first, and then the whole image.
  static PreprocessingPlan empty_plan() { return {{}, {0, 0}, true}; }

  // Adds the steps that stretch the image to a grid of views, each of which is `view` merged patches.
  void add_views(PreprocessingPlan& plan, Size image, Cut view, Cut grid = {}) const {
    const Size size{grid.columns * view.columns * tile.width, grid.rows * view.rows * tile.height};
    const Cut cut{view.rows, view.columns, grid.rows, grid.columns};
    plan.steps.insert(plan.steps.end(), {Restart{0, 0, image}, stretch(size), cut});
  }

  // To the nearest whole number, as Python rounds.
  static int64_t rounded(double value) { return int64_t(std::nearbyint(value)); }
};

}  // namespace vb
