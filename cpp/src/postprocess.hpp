// From the tower's embeddings for each tile to the image's or the video's embeddings, in the LLM's order.
#pragma once

#include "geometry/plan.hpp"

namespace vb {

// False if the tower's embeddings are already the LLM's, and in its order.
bool needs_postprocess(const Manifest& manifest, const PreprocessingPlan& plan);
// Writes plan.tokens embeddings, and as many for each DeepStack layer, and returns their end.
float* postprocess(const Manifest& manifest, const PreprocessingPlan& plan, const float* tiles, float* target);

}  // namespace vb
