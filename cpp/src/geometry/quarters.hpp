// The rule of Idefics2.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Bound both edges of the image, and with `split` of its four quarters before it. Partial patches are dropped.
class Quarters : public NativeRule {
 public:
  explicit Quarters(Record& settings)
      : NativeRule(settings),
        shortest_edge_(settings["shortest_edge"].positive()),
        longest_edge_(settings["longest_edge"].positive(kLargestCeiling)),
        split_(settings["split"].flag()) {
    if (shortest_edge_ < longer(tile)) invalid("geometry.shortest_edge must hold at least one patch");
  }

  PreprocessingPlan plan(Size image) const override {
    PreprocessingPlan plan{{}, split_ ? Cut{2, 2} : Cut{0, 0}, true};
    std::vector<Restart> parts;
    if (split_) {
      const int64_t x = image.width / 2, y = image.height / 2, right = image.width - x, bottom = image.height - y;
      if (!x || !y) too_thin(image, "which cuts it into quarters");
      parts = {{0, 0, {x, y}}, {x, 0, {right, y}}, {0, y, {x, bottom}}, {x, y, {right, bottom}}};
    }
    parts.push_back({0, 0, image});
    for (const Restart& part : parts) {
      const Size size = longer(part.size) > longest_edge_ ? with_longer_edge(part.size, longest_edge_) : part.size;
      auto span = [&](int64_t edge, int64_t patch) {
        edge = std::max(edge, shortest_edge_);
        return Span{edge, 0, edge - edge % patch};
      };
      const Resize resize{span(size.width, tile.width), span(size.height, tile.height)};
      plan.steps.insert(plan.steps.end(), {part, resize, Cut{resize.y.kept / tile.height, resize.x.kept / tile.width}});
    }
    return plan;
  }

  void accept_output(int64_t embeddings_per_item) override { require_fixed_output(embeddings_per_item); }

  bool gives_one_item() const override { return !split_; }

 private:
  int64_t shortest_edge_, longest_edge_;
  bool split_;
};

}  // namespace vb
