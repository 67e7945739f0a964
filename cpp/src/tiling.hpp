// Follows a plan.
#pragma once

#include "geometry.hpp"
#include "picture.hpp"

namespace vb {

// Fills `tiles`, [plan.tiles, height, width, 3].
void make_tiles(const Picture& image, const Plan& plan, const Geometry& geometry, uint8_t* tiles, size_t threads);

}  // namespace vb
