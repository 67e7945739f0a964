// The tower's pixels in, embeddings out.
#pragma once

#include "backends/backend.hpp"
#include "preparing.hpp"

namespace vb {

// Runs the tower, and writes into `embeddings` on the host, or if that is null, into `device`.
void encode(const PreparedBatch& prepared, const Backend& backend, float* embeddings, const OnDevice* device);

}  // namespace vb
