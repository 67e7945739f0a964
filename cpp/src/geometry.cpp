// Each rule rounds as runtime/geometry does in Python, floating-point operation for operation.
#include "geometry.hpp"

#include <algorithm>
#include <cmath>

#include "error.hpp"

namespace vb {
namespace {

// As in runtime/geometry/bounds.py.
constexpr int64_t kLongestEdge = 4'000'000, kMostPixels = 400'000'000, kFreePixels = 64'000'000, kGrowth = 4;
constexpr int64_t kMostTiledPixels = int64_t{1} << 31;
constexpr double kWorthShrinking = 1.1;

int64_t ceiling(int64_t top, int64_t bottom) { return (top + bottom - 1) / bottom; }
double ratio(int64_t top, int64_t bottom) { return double(top) / double(bottom); }
int64_t longer(Size size) { return std::max(size.width, size.height); }
int64_t shorter(Size size) { return std::min(size.width, size.height); }
Resize stretch(Size size) { return {{size.width, 0, size.width}, {size.height, 0, size.height}}; }
// Python's `//`, which can be one under the floor of the rounded quotient.
int64_t floor_divide(double top, double bottom) { return std::llround((top - std::fmod(top, bottom)) / bottom); }

Size with_longer_edge(Size size, int64_t edge) {
  const double aspect = ratio(size.width, size.height);
  return size.width >= size.height ? Size{edge, int64_t(edge / aspect)} : Size{int64_t(edge * aspect), edge};
}

struct Planner {
  Size tile, image;
  int64_t rows_per_item;
  bool accompanied;

  [[noreturn]] void too_thin(const std::string& cause) const {
    fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image is too thin for this model, ", cause,
         ". Pad or crop it.");
  }

  Plan whole(int64_t columns, int64_t rows) const {
    return {{stretch({columns * tile.width, rows * tile.height}), Cut{rows, columns}}, {rows, columns}, true};
  }

  Plan operator()(const FixedSize& rule) const {
    Plan plan;
    Size size = image;
    if (rule.square_fill && size.width != size.height) {
      size = {longer(image), longer(image)};
      plan.steps.push_back(Pad{size, *rule.square_fill});
    }
    const Size given = size;
    if (const int64_t edge = rule.shorter_edge) {
      const auto other = int64_t(ratio(edge * longer(size), shorter(size)));
      size = size.width <= size.height ? Size{edge, other} : Size{other, edge};
    } else {
      size = rule.size;
    }
    auto centre = [&](int64_t length, int64_t kept) {
      const double margin = std::max<int64_t>(length - kept, 0) / 2.0;
      return Span{length, int64_t(rule.even_crop ? std::nearbyint(margin) : margin), std::min(length, kept)};
    };
    Span x = centre(size.width, tile.width), y = centre(size.height, tile.height);
    if (rule.tall_first && given.height - size.height > 2 * std::max<int64_t>(given.width - size.width, 0)) {
      plan.steps.push_back(Resize{{given.width, 0, given.width}, y});
      y = {y.kept, 0, y.kept};
    }
    plan.steps.insert(plan.steps.end(), {Resize{x, y}, Pad{tile, {}}, Cut{}});
    return plan;
  }

  Plan operator()(const Tiles& rule) const {
    Plan plan;
    Size size = image;
    if (rule.longest_edge) {
      size = with_longer_edge(size, rule.longest_edge);
      int64_t& other = image.width >= image.height ? size.height : size.width;
      other = std::max<int64_t>(other + other % 2, 1);
      if (longer(size) > rule.edge_limit) size = with_longer_edge(size, rule.edge_limit);
      size = {std::max<int64_t>(size.width, 1), std::max<int64_t>(size.height, 1)};
      plan.steps.push_back(stretch(size));
    }
    if (rule.split && longer(size) > tile.width) {
      const Size covering = with_longer_edge(size, ceiling(longer(size), tile.width) * tile.width);
      auto tiles = [&](int64_t edge) { return std::max<int64_t>(ceiling(edge, tile.width), 1); };
      plan.grid = {tiles(covering.height), tiles(covering.width)};
      plan.steps.insert(plan.steps.end(),
                        {stretch({plan.grid.columns * tile.width, plan.grid.rows * tile.height}), plan.grid});
    }
    plan.steps.insert(plan.steps.end(), {stretch(tile), Cut{}});
    return plan;
  }

  Plan operator()(const ClosestRatio& rule) const {
    double nearest = INFINITY;
    Cut grid;
    for (int64_t count = rule.fewest; count <= rule.most; ++count) {
      for (int64_t across = 1; across <= count; ++across) {
        if (count % across) continue;
        const double distance = std::abs(ratio(image.width, image.height) - ratio(across, count / across));
        if (distance < nearest || (distance == nearest && 2 * image.area() > tile.area() * count)) {
          nearest = distance;
          grid = {count / across, across};
        }
      }
    }
    if (grid.rows * grid.columns == 1) return {{stretch(tile), Cut{}}};
    const Size canvas{grid.columns * tile.width, grid.rows * tile.height};
    return {{stretch(canvas), grid, Restart{0, 0, image}, stretch(tile), Cut{}}, grid};
  }

  Plan operator()(const BestFit& rule) const {
    if (accompanied && rule.several) return (*this)(*rule.several);
    auto merit = [&](Size canvas) {
      const double scale = std::min(ratio(canvas.width, image.width), ratio(canvas.height, image.height));
      return std::pair(std::min(int64_t(image.width * scale) * int64_t(image.height * scale), image.area()),
                       -canvas.area());
    };
    const Size canvas = *std::max_element(rule.canvases.begin(), rule.canvases.end(),
                                          [&](Size a, Size b) { return merit(a) < merit(b); });
    const double across = ratio(canvas.width, image.width), down = ratio(canvas.height, image.height);
    Size size = canvas;
    if (across < down)
      size.height = std::min(int64_t(std::ceil(image.height * across)), canvas.height);
    else
      size.width = std::min(int64_t(std::ceil(image.width * down)), canvas.width);
    const Cut grid{canvas.height / tile.height, canvas.width / tile.width};
    return {{stretch(size), Pad{canvas, {}}, grid, Restart{0, 0, image}, stretch(tile), Cut{}},
            grid,
            false,
            unpadding(grid, rule.most_tiles)};
  }

  Unpadding unpadding(Cut grid, int64_t most_tiles) const {
    const auto side = int64_t(std::sqrt(double(rows_per_item)));
    if (!side || side * side + 1 != rows_per_item)
      fail(VB_BAD_BUNDLE, "The bundle is damaged: a tile's rows are not a square.");
    Unpadding kept{side, 0, 0, grid.rows * side, grid.columns * side};
    auto whole_part = [](double value) { return int64_t(std::nearbyint(value * 1e7) / 1e7); };
    if (ratio(image.width, image.height) > ratio(kept.columns, kept.lines))
      kept.top = (kept.lines - whole_part(image.height * ratio(kept.columns, image.width))) / 2;
    else
      kept.left = (kept.columns - whole_part(image.width * ratio(kept.lines, image.height))) / 2;
    kept.lines -= 2 * kept.top;
    kept.columns -= 2 * kept.left;
    const double excess = most_tiles ? std::sqrt(ratio(kept.lines * kept.columns, most_tiles * side * side)) : 0;
    if (excess > kWorthShrinking) {
      kept.lines = floor_divide(kept.lines, excess);
      kept.columns = floor_divide(kept.columns, excess);
    }
    return kept;
  }

  Plan operator()(const Area& rule) const {
    if (ratio(longer(image), shorter(image)) > rule.ratio_limit)
      too_thin("which takes proportions of up to " + std::to_string(rule.ratio_limit) + " to 1");
    const int64_t side = tile.width;
    auto both = [&](auto cells) { return Size{int64_t(cells(image.width)), int64_t(cells(image.height))}; };
    Size grid = both([&](int64_t edge) { return std::nearbyint(ratio(edge, side)); });
    if (grid.area() * side * side > rule.most) {
      const double excess = std::sqrt(ratio(image.area(), rule.most));
      grid = both([&](int64_t edge) { return std::max(std::floor(edge / excess / side), 1.0); });
    } else if (grid.area() * side * side < rule.least) {
      const double lack = std::sqrt(ratio(rule.least, image.area()));
      grid = both([&](int64_t edge) { return std::ceil(edge * lack / side); });
    }
    return whole(grid.width, grid.height);
  }

  Plan operator()(const Box& rule) const {
    const double excess = std::max({ratio(image.width, rule.box.width), ratio(image.height, rule.box.height), 1.0});
    const Size size{int64_t(image.width / excess), int64_t(image.height / excess)};
    if (!size.area()) too_thin("which would shrink its short edge to nothing");
    return whole(ceiling(size.width, tile.width), ceiling(size.height, tile.height));
  }

  Plan operator()(const Filled& rule) const {
    const int64_t side = tile.width;
    const double scale = std::sqrt(ratio(rule.cells * side * side, image.area()));
    const auto columns = int64_t(scale * image.width / side), rows = int64_t(scale * image.height / side);
    if (!rows) return whole(std::min(image.width / image.height, rule.cells), 1);
    if (!columns) return whole(1, std::min(image.height / image.width, rule.cells));
    return whole(columns, rows);
  }

  Plan operator()(const Quarters& rule) const {
    Plan plan{{}, rule.split ? Cut{2, 2} : Cut{0, 0}, true};
    std::vector<Restart> parts;
    if (rule.split) {
      const int64_t x = image.width / 2, y = image.height / 2, right = image.width - x, bottom = image.height - y;
      if (!x || !y) too_thin("which cuts it into quarters");
      parts = {{0, 0, {x, y}}, {x, 0, {right, y}}, {0, y, {x, bottom}}, {x, y, {right, bottom}}};
    }
    parts.push_back({0, 0, image});
    for (const Restart& part : parts) {
      const Size size =
          longer(part.size) > rule.longest_edge ? with_longer_edge(part.size, rule.longest_edge) : part.size;
      auto span = [&](int64_t edge, int64_t cell) {
        edge = std::max(edge, rule.shortest_edge);
        return Span{edge, 0, edge - edge % cell};
      };
      const Resize resize{span(size.width, tile.width), span(size.height, tile.height)};
      plan.steps.insert(plan.steps.end(), {part, resize, Cut{resize.y.kept / tile.height, resize.x.kept / tile.width}});
    }
    return plan;
  }
};

template <class... Parts>
[[noreturn]] void too_long(Size image, const Parts&... cause) {
  fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image is too long for this model: ", cause...,
       ". Crop it.");
}

// Resizing goes horizontally first, so a very narrow image grows wide while it is still tall.
void check_sizes(const Plan& plan, Size image) {
  auto check = [&](Size size, int64_t limit) {
    if (const double pixels = double(size.width) * double(size.height); pixels > double(limit))
      too_long(image, "preparing it would take ", int64_t(pixels / 1e6), " megapixels, and the limit is ",
               limit / 1'000'000);
  };
  Size size = image;
  for (const auto& step : plan.steps) {
    if (const auto* resize = std::get_if<Resize>(&step)) {
      const Size result{resize->x.kept, resize->y.kept};
      check(result, kMostPixels);
      const int64_t ends = std::max(size.area(), result.area());
      check({result.width, size.height}, std::clamp(kGrowth * ends, kFreePixels, kMostPixels));
      size = result;
    }
    if (const auto* pad = std::get_if<Pad>(&step)) check(size = pad->size, kMostPixels);
    if (const auto* restart = std::get_if<Restart>(&step)) size = restart->size;
  }
}

}  // namespace

Plan plan_image(const Manifest& manifest, Size image, bool accompanied) {
  const int64_t rows = manifest.rows_per_item;
  if (longer(image) > kLongestEdge) too_long(image, "an edge may have up to 4,000,000 pixels");
  Plan plan = std::visit(Planner{manifest.geometry.tile, image, rows, accompanied}, manifest.geometry.rule);
  check_sizes(plan, image);
  for (const auto& step : plan.steps) {
    if (const Cut* cut = std::get_if<Cut>(&step)) {
      if (cut->rows < 1 || cut->columns < 1) fail(VB_BAD_BUNDLE, "The bundle is damaged: its geometry makes no tiles.");
      plan.cuts.push_back(*cut);
      plan.tiles += cut->rows * cut->columns;
    }
  }
  if (plan.tiles > kMostTiledPixels / manifest.geometry.tile.area())
    fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image makes ", plan.tiles,
         " tiles, which is too many.");
  if (rows ? manifest.deepstack != 0 : !plan.native || plan.cuts.size() > 1)
    fail(VB_BAD_BUNDLE, "The bundle is damaged: its output does not suit its geometry.");
  if (plan.unpadding)
    plan.tokens = rows - 1 + plan.unpadding->lines * (plan.unpadding->columns + 1);
  else
    plan.tokens = rows ? rows * (plan.native ? int64_t(plan.cuts.size()) : plan.tiles) : plan.tiles;
  return plan;
}

std::vector<Table> grid_tables(const Geometry& geometry, Cut grid) {
  const int64_t count = grid.rows * grid.columns;
  std::vector<Table> tables{{"cells", {count, 2}, {}}};
  for (int64_t cell = 0; cell < count; ++cell)
    tables[0].values.insert(tables[0].values.end(), {int32_t(cell / grid.columns), int32_t(cell % grid.columns)});
  if (const Area* rule = std::get_if<Area>(&geometry.rule); rule && rule->window) {
    const int64_t side = rule->window, across = ceiling(grid.columns, side),
                  windows = ceiling(grid.rows, side) * across;
    Table members{"members", {windows, side * side}, std::vector<int32_t>(windows * side * side, -1)},
        slots{"slots", {count}, {}};
    for (int64_t cell = 0; cell < count; ++cell) {
      const int64_t row = cell / grid.columns, column = cell % grid.columns;
      const int64_t slot = (row / side * across + column / side) * side * side + row % side * side + column % side;
      members.values[slot] = int32_t(cell);
      slots.values.push_back(int32_t(slot));
    }
    tables.insert(tables.end(), {members, slots});
  }
  return tables;
}

}  // namespace vb
