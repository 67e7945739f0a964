// From the tower's embeddings for each tile to the image's embeddings, in the LLM's order.
#pragma once

#include "geometry/plan.hpp"

namespace vb {

// Writes plan.tokens embeddings, and returns their end.
float* postprocess(const PreprocessingPlan& plan, const float* tiles, int64_t hidden, float* target);

}  // namespace vb
