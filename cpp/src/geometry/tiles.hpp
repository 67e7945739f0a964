// The rule of Idefics3 and SmolVLM.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Scale the longer edge, stretch to a whole grid of square tiles, and add the whole image as a last tile.
class Tiles : public TiledRule {
 public:
  explicit Tiles(Record& settings)
      : TiledRule(settings),
        edge_limit_(settings["edge_limit"].positive(kLargestCeiling)),
        split_(settings["split"].flag()) {
    if (const Json edge = settings["longest_edge"]; !edge.is_null()) longest_edge_ = edge.positive();
    require_square_tile();
  }

  PreprocessingPlan plan(Size image) const override {
    PreprocessingPlan plan;
    Size size = image;
    if (longest_edge_) {
      size = with_longer_edge(size, longest_edge_);
      int64_t& other = image.width >= image.height ? size.height : size.width;
      other = std::max<int64_t>(other + other % 2, 1);
      if (longer(size) > edge_limit_) size = with_longer_edge(size, edge_limit_);
      size = {std::max<int64_t>(size.width, 1), std::max<int64_t>(size.height, 1)};
      plan.steps.push_back(stretch(size));
    }
    if (split_ && longer(size) > tile.width) {
      const Size covering = with_longer_edge(size, ceiling(longer(size), tile.width) * tile.width);
      auto tiles = [&](int64_t edge) { return std::max<int64_t>(ceiling(edge, tile.width), 1); };
      plan.grid = {tiles(covering.height), tiles(covering.width)};
      plan.steps.insert(plan.steps.end(),
                        {stretch({plan.grid.columns * tile.width, plan.grid.rows * tile.height}), plan.grid});
    }
    plan.steps.insert(plan.steps.end(), {stretch(tile), Cut{}});
    return plan;
  }

  bool gives_one_item() const override { return !split_; }

 private:
  int64_t longest_edge_ = 0;  // 0 if the image is not scaled first
  int64_t edge_limit_;
  bool split_;
};

}  // namespace vb
