// The rule of Pixtral, Mistral 3 and LightOnOCR.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Shrink to fit a box, and round each edge up to whole merged patches.
class Box : public NativeRule {
 public:
  explicit Box(Record& settings) : NativeRule(settings) {
    const std::vector<Json> edges = settings["box"].list(2, 2);
    box_ = {edges[0].positive(kLargestCeiling), edges[1].positive(kLargestCeiling)};
    if (const auto merge = settings.optional("merge")) merge_ = merge->positive(kLargestCount);
  }

  PreprocessingPlan plan(Size image) const override {
    const double excess = std::max({ratio(image.width, box_.width), ratio(image.height, box_.height), 1.0});
    const Size size{int64_t(image.width / excess), int64_t(image.height / excess)};
    if (!size.area()) too_thin(image, "which would shrink its short edge to nothing");
    const int64_t columns = std::max(ceiling(size.width, tile.width), merge_);
    const int64_t rows = std::max(ceiling(size.height, tile.height), merge_);
    PreprocessingPlan plan = stretched_to(columns, rows);
    plan.grid = {rows / merge_, columns / merge_};
    return plan;
  }

  int64_t embeddings(Cut grid) const override { return (grid.rows / merge_) * (grid.columns / merge_); }
  bool gives_one_item() const override { return merge_ == 1; }

  void accept_output(int64_t embeddings_per_item) override {
    if (merge_ > 1 && embeddings_per_item != kDynamic)
      invalid("with merge, the output must have an embedding for each square of patches");
  }

  std::vector<Tensor> graph_inputs() const override {
    std::vector<Tensor> inputs = NativeRule::graph_inputs();
    if (merge_ > 1) inputs.push_back({"groups", "int32", {"groups", merge_ * merge_}});
    return inputs;
  }

  // `groups` has the indices of each embedding's patches.
  std::vector<Table> tables(Cut grid) const override {
    std::vector<Table> tables = NativeRule::tables(grid);
    if (merge_ == 1) return tables;
    Table groups{"groups", {embeddings(grid), merge_ * merge_}, {}};
    for (int64_t top = 0; top + merge_ <= grid.rows; top += merge_)
      for (int64_t left = 0; left + merge_ <= grid.columns; left += merge_)
        for (int64_t patch = 0; patch < merge_ * merge_; ++patch)
          groups.values.push_back(int32_t((top + patch / merge_) * grid.columns + left + patch % merge_));
    tables.push_back(std::move(groups));
    return tables;
  }

 private:
  Size box_;
  // If above 1, `tile` is one patch, and each whole square of this many along an edge gives an embedding.
  int64_t merge_ = 1;
};

}  // namespace vb
