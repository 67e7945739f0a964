// From the tower's rows for each tile to the image's rows, in the LLM's order.
#pragma once

#include "geometry.hpp"

namespace vb {

// Writes plan.tokens rows, and returns their end.
float* arrange(const Plan& plan, const float* tiles, int64_t hidden, float* target);

}  // namespace vb
