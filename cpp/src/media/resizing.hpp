// Antialiased resampling in the fixed-point form of Pillow, torchvision and the Python runtime.
#pragma once

#include "geometry/plan.hpp"
#include "media/picture.hpp"

namespace vb {

// Horizontally and then vertically, rounding to 8 bits after each.
Picture resize(const Picture& picture, const Resize& step, Filter filter, size_t threads);

}  // namespace vb
