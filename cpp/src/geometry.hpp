// The manifest's geometry rules: from an image's size alone, the steps that make its tiles.
#pragma once

#include "manifest.hpp"

namespace vb {

// Along one axis: resample to `length` pixels, and keep `kept` of them from `start`.
struct Span {
  int64_t length, start, kept;
};
struct Resize {
  Span x, y;
};
// Into the middle of a larger image.
struct Pad {
  Size size;
  Colour fill;
};
struct Cut {
  int64_t rows = 1, columns = 1;
};
// Go back to a part of the image as it was given.
struct Restart {
  int64_t left, top;
  Size size;
};

// Of the map of a grid's rows: the margins to drop, and the lines and columns to resample the rest to.
struct Unpadding {
  int64_t side, top, left, lines, columns;
};

struct Plan {
  std::vector<std::variant<Resize, Pad, Cut, Restart>> steps;
  Cut grid{0, 0};
  bool native = false;  // each cut makes one item for the tower; otherwise each tile is one
  std::optional<Unpadding> unpadding{};
  std::vector<Cut> cuts{};
  int64_t tiles = 0, tokens = 0;
};

Plan plan_image(const Manifest& manifest, Size image, bool accompanied);

struct Table {
  std::string name;
  Shape shape;
  std::vector<int32_t> values;
};
// What a native-resolution tower is told of a picture's grid.
std::vector<Table> grid_tables(const Geometry& geometry, Cut grid);

}  // namespace vb
