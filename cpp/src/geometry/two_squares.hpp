// The rule of DeepSeek-OCR 2.
#pragma once

#include <numeric>

#include "geometry/closest_ratio.hpp"
#include "geometry/views.hpp"

namespace vb {

// Cut an image that is larger than a tile into square tiles, and add it whole, padded to a square of another size.
// Each view's last embedding is the model's separator, which only the last one keeps.
class TwoSquares : public ViewsRule {
 public:
  explicit TwoSquares(Record& settings)
      : ViewsRule(settings),
        side_(settings["side"].positive(kLargestCount)),
        overview_side_(settings["overview_side"].positive(kLargestCount)),
        fewest_(settings["fewest"].positive(kLargestCount)),
        most_(settings["most"].positive(kLargestCount)) {
    const std::vector<Json> levels = settings["fill"].list(3, 3);
    for (size_t channel = 0; channel < 3; ++channel) fill_[channel] = uint8_t(levels[channel].integer(0, 255));
    if (fewest_ > most_) invalid("geometry.fewest must not be more than geometry.most");
  }

  PreprocessingPlan plan(Size image) const override {
    const int64_t edge = overview_side_ * tile.width, tile_edge = side_ * tile.width;
    const double scale = ratio(edge, longer(image));
    const Size size{rounded(image.width * scale), rounded(image.height * scale)};
    if (!shorter(size)) too_thin(image, "which would shrink its short edge to nothing");
    PreprocessingPlan plan = empty_plan();
    if (most_ > 1 && longer(image) > tile_edge) {
      plan.grid = closest_of(grids_of(fewest_, most_), image, tile_edge * tile_edge);
      add_views(plan, image, {side_, side_}, plan.grid);
    }
    plan.steps.insert(plan.steps.end(), {Restart{0, 0, image}, stretch(size), Pad{{edge, edge}, fill_},
                                         Cut{overview_side_, overview_side_}});
    return plan;
  }

  int64_t newline_embeddings() const override { return 1; }

  std::vector<Tensor> graph_inputs() const override {
    std::vector<Tensor> inputs = NativeRule::graph_inputs();
    inputs.push_back({"square", "int32", {"side", "side"}});
    return inputs;
  }

  // `square` has each merged patch's index, by its row and column. Its shape tells the graph the view's size.
  std::vector<Table> tables(Cut grid) const override {
    std::vector<Table> tables = NativeRule::tables(grid);
    tables.push_back({"square", {grid.rows, grid.columns}, std::vector<int32_t>(grid.rows * grid.columns)});
    std::iota(tables.back().values.begin(), tables.back().values.end(), 0);
    return tables;
  }

 private:
  int64_t side_, overview_side_, fewest_, most_;
  Colour fill_;
};

}  // namespace vb
