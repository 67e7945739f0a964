// The one interface that every backend offers.
#pragma once

#include <functional>
#include <memory>
#include <numeric>

#include "bundle.hpp"
#include "geometry.hpp"

namespace vb {

inline int64_t volume(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

// A place in the caller's GPU memory.
struct OnDevice {
  float* rows;
  void* stream;
};

struct Pass {
  const uint8_t* pixels;
  Shape shape;
  const std::vector<Table>& tables;
  float* rows;  // on the host, where they are checked
  Shape rows_shape;
  const OnDevice* device = nullptr;  // where they go as well
};

class Backend {
 public:
  virtual ~Backend() = default;
  // How many items of this shape go into one pass. 0 if the backend cannot take it.
  virtual int64_t max_batch(const Shape& item) const = 0;
  // Any thread may call these.
  virtual void run(const Pass& pass) const = 0;
  virtual void upload(const float* rows, size_t values, const OnDevice& target) const = 0;

  std::string name, precision;
};

// `device` is negative for the CPU. Each runs the bundle's probes, unless it is FP32 on the CPU.
std::unique_ptr<Backend> open_onnx_runtime(const Bundle& bundle, const std::string& precision, int device,
                                           size_t threads);
std::unique_ptr<Backend> open_tensorrt(const Bundle& bundle, const std::string& precision, int device);

// Picks one, and never falls back without saying so in `passed_over`.
std::unique_ptr<Backend> open_backend(const Bundle& bundle, const std::string& name, const std::string& precision,
                                      int device, size_t threads, std::string& passed_over);

// Throws unless the backend reproduces PyTorch's rows.
void prove(const Bundle& bundle, const Backend& backend);

// A GPU's compute capability, such as "sm90". It asks the driver, since both libraries misreport a missing one.
// That starts CUDA, after which a forked child cannot, so it comes after every check that needs no GPU.
std::string require_gpu(int index);

}  // namespace vb
