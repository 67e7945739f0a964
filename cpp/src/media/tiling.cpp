#include "media/tiling.hpp"

#include <cstring>

#include "error.hpp"
#include "media/resizing.hpp"

namespace vb {
namespace {

Picture pad(const Picture& inner, const Pad& step) {
  if (inner.size == step.size) return inner;
  const Picture outer(step.size);
  const uint8_t fill[4] = {step.fill[0], step.fill[1], step.fill[2], 0};
  for (int64_t pixel = 0; pixel < step.size.area(); ++pixel) std::memcpy(outer.first + pixel * 4, fill, 4);
  const int64_t left = step.centred ? (step.size.width - inner.size.width) / 2 : 0;
  const int64_t top = step.centred ? (step.size.height - inner.size.height) / 2 : 0;
  for (int64_t y = 0; y < inner.size.height; ++y)
    std::memcpy(outer.line(top + y) + left * 4, inner.line(y), inner.size.width * 4);
  return outer;
}

uint8_t* cut_picture(const Picture& image, Cut grid, Size tile, uint8_t* target) {
  for (int64_t index = 0; index < grid.rows * grid.columns; ++index) {
    for (int64_t y = 0; y < tile.height; ++y, target += 3) {
      const uint8_t* source =
          image.line(index / grid.columns * tile.height + y) + index % grid.columns * tile.width * 4;
      // Copying four bytes is faster than three. The next pixel overwrites the fourth.
      for (int64_t x = 1; x < tile.width; ++x, source += 4, target += 3) std::memcpy(target, source, 4);
      std::memcpy(target, source, 3);
    }
  }
  return target;
}

uint8_t* cut(const Picture& image, Cut grid, Size tile, uint8_t* target) {
  const Size size{grid.columns * tile.width, grid.rows * tile.height};
  if (!(image.size == Size{grid.across * size.width, grid.down * size.height}))
    fail(VB_INTERNAL, "A preprocessing plan does not fill its tiles.");
  for (int64_t top = 0; top < image.size.height; top += size.height)
    for (int64_t left = 0; left < image.size.width; left += size.width)
      target = cut_picture(image.part(left, top, size), grid, tile, target);
  return target;
}

}  // namespace

void make_tiles(const Picture& given, const PreprocessingPlan& plan, const Rule& rule, uint8_t* tiles, size_t threads) {
  Picture image = given;
  for (const auto& step : plan.steps) {
    if (const auto* resizing = std::get_if<Resize>(&step)) image = resize(image, *resizing, rule.filter, threads);
    if (const auto* padding = std::get_if<Pad>(&step)) image = pad(image, *padding);
    if (const auto* restart = std::get_if<Restart>(&step))
      image = given.part(restart->left, restart->top, restart->size);
    if (const auto* grid = std::get_if<Cut>(&step)) tiles = cut(image, *grid, rule.tile, tiles);
  }
}

}  // namespace vb
