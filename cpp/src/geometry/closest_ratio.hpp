// The rule of InternVL, Aya Vision, GOT-OCR2 and Granite Docling.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Every grid with this many tiles: the smallest first, and of those the narrowest.
inline std::vector<Cut> grids_of(int64_t fewest, int64_t most) {
  std::vector<Cut> grids;
  for (int64_t count = fewest; count <= most; ++count)
    for (int64_t across = 1; across <= count; ++across)
      if (count % across == 0) grids.push_back({count / across, across});
  return grids;
}

// The grid whose proportions are nearest to the image's.
inline Cut closest_of(const std::vector<Cut>& grids, Size image, int64_t tile_pixels) {
  double nearest = INFINITY;
  Cut chosen;
  for (const Cut& grid : grids) {
    const double distance = std::abs(ratio(image.width, image.height) - ratio(grid.columns, grid.rows));
    if (distance < nearest || (distance == nearest && 2 * image.area() > tile_pixels * grid.rows * grid.columns)) {
      nearest = distance;
      chosen = grid;
    }
  }
  return chosen;
}

// Stretch to the grid of tiles whose proportions are nearest, and add the whole image as a last tile.
class ClosestRatio : public TiledRule {
 public:
  explicit ClosestRatio(Record& settings)
      : TiledRule(settings),
        fewest_(settings["fewest"].positive(kLargestCount)),
        most_(settings["most"].positive(kLargestCount)) {
    if (const auto longest = settings.nullable("longest_side")) longest_side_ = longest->positive(kLargestCount);
    if (const auto spreads = settings.nullable("spreads")) {
      Record nested(*spreads);
      spreads_ = Spreads{nested["most"].positive(kLargestCount), bound(nested, "wider_than"), bound(nested, "widest"),
                         bound(nested, "shrunk_below")};
      nested.finish();
    }
  }

  PreprocessingPlan plan(Size image) const override {
    Cut grid = nearest_grid(image, most_);
    if (is_spread(image, grid)) grid = nearest_grid(image, spreads_->most);
    if (grid.rows * grid.columns == 1) return {{stretch(tile), Cut{}}};
    const Size canvas{grid.columns * tile.width, grid.rows * tile.height};
    return {{stretch(canvas), grid, Restart{0, 0, image}, stretch(tile), Cut{}}, grid};
  }

  bool gives_one_item() const override { return most_ == 1 && !spreads_; }

 private:
  // Another limit on tiles for wide pages. A bound of 0 is no bound.
  struct Spreads {
    int64_t most;
    double wider_than, widest, shrunk_below;
  };

  static double bound(Record& spreads, const std::string& name) {
    const auto given = spreads.optional(name);
    const double value = given ? given->number() : 0;
    if (!(value >= 0 && value <= double(kLargestLength))) invalid(given->path() + " must be from 0 to 65,536");
    return value;
  }

  Cut nearest_grid(Size image, int64_t most) const {
    std::vector<Cut> grids;
    for (const Cut& grid : grids_of(fewest_, most))
      if (std::max(grid.rows, grid.columns) <= longest_side_) grids.push_back(grid);
    return closest_of(grids, image, tile.area());
  }

  bool is_spread(Size image, Cut usual) const {
    if (!spreads_) return false;
    const double aspect = ratio(image.width, image.height), scale = ratio(usual.columns * tile.width, image.width);
    return aspect > spreads_->wider_than && (spreads_->widest == 0 || aspect <= spreads_->widest) &&
           (spreads_->shrunk_below == 0 || scale < spreads_->shrunk_below);
  }

  int64_t fewest_, most_, longest_side_ = kLargestCount;
  std::optional<Spreads> spreads_;
};

}  // namespace vb
