// Images and videos in, the tower's pixels out.
#pragma once

#include "bundle/bundle.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

// An image or a video.
struct PreparedMedia {
  PreprocessingPlan plan;
  std::unique_ptr<uint8_t[]> tiles;
  size_t size = 0;
  std::vector<double> timestamps;  // empty for an image
};

// What a vb_batch holds. The tower may need several batches to encode it.
struct PreparedBatch {
  std::shared_ptr<const Bundle> bundle;
  std::vector<PreparedMedia> media;
  std::vector<vb_shape> shapes;
  std::vector<vb_media_shape> media_shapes;  // they point to the timestamps in `media`
  std::vector<Table> tables;                 // the graph's inputs that every image shares
  size_t values = 0;                         // floats in all the embeddings
};

vb_shape shape_of(const PreprocessingPlan& plan);
// Decodes the images and the videos' frames, and makes their tiles.
PreparedBatch prepare(std::shared_ptr<const Bundle> bundle, const vb_media* media, size_t count,
                      const vb_prepare_options& options, size_t threads);

}  // namespace vb
