// The parts of bundle.json that the runtime uses. docs/bundle-format.md describes them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace vb {

struct Size {
  int64_t width = 0, height = 0;
  int64_t area() const { return width * height; }
  bool operator==(const Size& other) const { return width == other.width && height == other.height; }
};
using Colour = std::array<uint8_t, 3>;
using Shape = std::vector<int64_t>;
enum class Filter { bilinear, bicubic, lanczos };

// An optional number is 0 where the manifest has null.
struct FixedSize {
  int64_t shorter_edge;
  Size size;
  std::optional<Colour> square_fill;
  bool even_crop, tall_first;
};
struct Tiles {
  int64_t longest_edge, edge_limit;
  bool split;
};
struct ClosestRatio {
  int64_t fewest, most;
};
struct BestFit {
  std::vector<Size> canvases;
  int64_t most_tiles;
  std::optional<FixedSize> several;
};
struct Area {
  int64_t least, most, ratio_limit, window;
};
struct Box {
  Size box;
};
struct Filled {
  int64_t cells;
};
struct Quarters {
  int64_t shortest_edge, longest_edge;
  bool split;
};

struct Geometry {
  Size tile;
  Filter filter;
  std::variant<FixedSize, Tiles, ClosestRatio, BestFit, Area, Box, Filled, Quarters> rule;
};

struct Layout {
  std::string single = "{rows}";
  std::optional<std::string> tile;
  std::string row_end, overview, line_break, fence, spacing, start, after_images, end;
  std::string place = "front", positions = "flat", attention = "causal";
  int64_t first_position = 0;
};

struct Text {
  std::string tokenizer, placeholder, marker, first_token;
  int64_t placeholder_id = -200;
  float embedding_scale = 1;
  Layout layout;
};

enum Metric { mean_cosine, worst_cosine, norm_error, mean_relative_error, relative_error, kMetrics };
inline constexpr std::array<const char*, kMetrics> kMetricNames = {"mean_cosine", "worst_cosine", "norm_error",
                                                                   "mean_relative_error", "relative_error"};

struct Limit {
  Metric metric;
  double bound;
  bool at_least;
};

struct Variant {
  std::string runtime_graph, weights;
  std::vector<Limit> limits;
};

struct Engine {
  std::string file, precision, library, version, target;
  std::vector<Shape> largest;  // for each profile
};

struct File {
  uint64_t size;
  std::string sha256;
};

struct Manifest {
  int64_t hidden_size, deepstack;
  int64_t rows_per_item;        // 0 if there is one for each of an item's tokens
  int64_t longest_instruction;  // 0 if the tower reads none
  std::string input, output, probes;
  Geometry geometry;
  Text text;
  std::map<std::string, Variant> variants;
  std::vector<Engine> engines;
  std::map<std::string, File> files;
};

// Throws a Failure for another format, and std::exception with the cause for damage.
Manifest parse_manifest(const std::string& json);

}  // namespace vb
