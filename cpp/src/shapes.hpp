// Sizes of images and shapes of tensors.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace vb {

struct Size {
  int64_t width = 0, height = 0;
  int64_t area() const { return width * height; }
  bool operator==(const Size& other) const { return width == other.width && height == other.height; }
};
using Colour = std::array<uint8_t, 3>;
using Shape = std::vector<int64_t>;

inline int64_t volume(const Shape& shape) {
  int64_t product = 1;
  for (int64_t length : shape) product *= length;
  return product;
}

}  // namespace vb
