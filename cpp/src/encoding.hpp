// Images in, embeddings out.
#pragma once

#include "backends/backend.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

struct PreparedImage {
  PreprocessingPlan plan;
  std::unique_ptr<uint8_t[]> tiles;
  size_t size = 0;
};

// What a vb_batch holds. The tower may need several batches to encode it.
struct PreparedImages {
  std::shared_ptr<const Bundle> bundle;
  std::vector<PreparedImage> images;
  std::vector<vb_shape> shapes;
  std::vector<Table> tables;  // the graph's inputs that every image shares
  size_t values = 0;          // floats in all the images' embeddings
};

vb_shape shape_of(const PreprocessingPlan& plan);
// Decodes the images, and makes their tiles.
PreparedImages prepare(std::shared_ptr<const Bundle> bundle, const vb_image* images, size_t count,
                       const vb_prepare_options& options, size_t threads);
// Runs the tower, and writes into `embeddings` on the host, or if that is null, into `device`.
void encode(const PreparedImages& prepared, const Backend& backend, float* embeddings, const OnDevice* device);

}  // namespace vb
