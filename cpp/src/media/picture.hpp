// Pixels in memory: four bytes each. The fourth is alpha while decoding, and otherwise unused.
#pragma once

#include <memory>

#include "shapes.hpp"

namespace vb {

// Copies share their pixels.
struct Picture {
  // Vector loads may run this far past the last pixel.
  static constexpr size_t kSlack = 32;

  Picture() = default;
  explicit Picture(Size size)
      : size(size), stride(size.width * 4), memory(new uint8_t[size.area() * 4 + kSlack]), first(memory.get()) {}

  uint8_t* line(int64_t y) const { return first + y * stride; }

  Picture part(int64_t left, int64_t top, Size part_size) const {
    Picture view = *this;
    view.size = part_size;
    view.first = line(top) + left * 4;
    return view;
  }

  Size size;
  int64_t stride = 0;
  std::shared_ptr<uint8_t[]> memory;
  uint8_t* first = nullptr;
};

}  // namespace vb
