// The one interface that every backend offers. table.cpp lists the backends.
#pragma once

#include "bundle/bundle.hpp"

namespace vb {

// A place in the caller's GPU memory.
struct OnDevice {
  float* embeddings;
  void* stream;
};

// One run of the tower, on items of one shape. An item is a tile, or a whole picture as merged patches.
struct Batch {
  const uint8_t* pixels;
  Shape shape;
  const std::vector<Table>& tables;  // the graph's other inputs
  float* embeddings;                 // host memory for the output, which is always written
  Shape embeddings_shape;            // [items, embeddings for each, hidden_size]
  const OnDevice* device = nullptr;  // if set, the output is written there as well
};

struct BackendOptions {
  std::string name, precision;  // a Backend is never given "auto"
  int device;                   // the GPU's index
  size_t threads;
};

// Any thread may call the const methods.
class Backend {
 public:
  explicit Backend(const BackendOptions& options) : name(options.name), precision(options.precision) {}
  virtual ~Backend() = default;

  // How many items of this shape go into one batch. 0 if the backend cannot take the shape.
  virtual int64_t max_batch(const Shape& item) const = 0;
  virtual void run(const Batch& batch) const = 0;
  // Copies floats from the host into the caller's GPU memory. By default a backend cannot, and this throws.
  virtual void upload(const float* embeddings, size_t values, const OnDevice& target) const;
  // Called once, before the backend serves. By default it is check_probes, at every batch size.
  virtual void self_check(const Bundle& bundle);

  const std::string name, precision;
};

// Loads and checks the backend that the options name. For "auto", `passed_over` says why each faster one was not used.
std::unique_ptr<Backend> open_backend(const Bundle& bundle, const BackendOptions& options, std::string& passed_over);

// Runs each item of the bundle's probes alone, and with `vary_batches` also in pairs and in a full batch. Throws
// VB_GATE_FAILED unless the embeddings are PyTorch's, within the variant's limits.
void check_probes(const Bundle& bundle, const Backend& backend, bool vary_batches);

// An NVIDIA GPU's compute capability, such as "sm90". It asks the driver, since ONNX Runtime and TensorRT both
// misreport a missing GPU. That starts CUDA, after which a forked child cannot, so call it after every check that needs
// no GPU.
std::string require_gpu(int index);

}  // namespace vb
