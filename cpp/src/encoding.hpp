// Images in, rows out.
#pragma once

#include "backend.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

struct Prepared {
  Plan plan;
  std::unique_ptr<uint8_t[]> tiles;
  size_t size = 0;
};

struct Batch {
  std::shared_ptr<const Bundle> bundle;
  std::vector<Prepared> images;
  std::vector<vb_shape> shapes;
  std::vector<Table> tables;  // that every image shares
  size_t values = 0;
};

vb_shape shape_of(const Plan& plan);
Batch prepare(std::shared_ptr<const Bundle> bundle, const vb_image* images, size_t count,
              const vb_prepare_options& options, size_t threads);
// Into `rows` on the host, or if that is null, into `device`.
void encode(const Batch& batch, const Backend& backend, float* rows, const OnDevice* device);

}  // namespace vb
