// Follows a preprocessing plan, to make an image's tiles.
#pragma once

#include "geometry/rule.hpp"
#include "media/picture.hpp"

namespace vb {

// Fills `tiles`, [plan.tiles, height, width, 3].
void make_tiles(const Picture& image, const PreprocessingPlan& plan, const Rule& rule, uint8_t* tiles, size_t threads);

}  // namespace vb
