// The table of backends, and the choice among them. Nothing else knows which backends there are.
#include <dlfcn.h>

#include "backends/backend.hpp"
#include "error.hpp"

namespace vb {

// Each is defined in its backend's file. It throws VB_UNAVAILABLE if the machine, the build or the bundle lacks
// something.
using OpenBackend = std::unique_ptr<Backend>(const Bundle& bundle, const BackendOptions& options);
OpenBackend open_tensorrt, open_cuda, open_cpu;

namespace {

struct Entry {
  const char* name;
  OpenBackend* open;
  std::vector<std::string> precisions;
  const char* usual_precision;  // what "auto" means if the bundle has it; otherwise that is fp32
  bool needs_nvidia_driver;
  bool automatic;  // whether the backend "auto" tries it
};

// Fastest first, which is the order that "auto" tries them in.
const std::vector<Entry>& backends() {
  static const std::vector<Entry> table{
      {"tensorrt", open_tensorrt, {"fp32", "fp16", "bf16", "int8", "fp8"}, "fp16", true, true},
      {"cuda", open_cuda, {"fp32", "fp16"}, "fp16", true, true},
      {"cpu", open_cpu, {"fp32", "int8"}, "fp32", false, true},
  };
  return table;
}

// Loading the driver does not start CUDA.
void* nvidia_driver() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) fail(VB_UNAVAILABLE, "No GPU was found: there is no NVIDIA driver. Use the cpu backend.");
  return driver;
}

std::unique_ptr<Backend> open_entry(const Entry& entry, const Bundle& bundle, BackendOptions options) {
  if (entry.needs_nvidia_driver) nvidia_driver();
  const auto& variants = bundle.manifest().variants;
  options.name = entry.name;
  std::string& precision = options.precision;
  if (precision == "auto") precision = variants.count(entry.usual_precision) ? entry.usual_precision : "fp32";
  if (!variants.count(precision))
    fail(VB_UNAVAILABLE, "The bundle has no ", precision, " variant. Export it again with --precision ", precision,
         ".");
  if (!std::count(entry.precisions.begin(), entry.precisions.end(), precision))
    fail(VB_UNAVAILABLE, "The ", entry.name, " backend cannot compute in ", precision,
         ". Use fp32, or the tensorrt backend.");
  std::unique_ptr<Backend> backend = entry.open(bundle, options);
  backend->self_check(bundle);
  return backend;
}

std::unique_ptr<Backend> open_fastest(const Bundle& bundle, const BackendOptions& options, std::string& passed_over) {
  if (options.device) require_gpu(options.device);
  std::vector<const Entry*> candidates;
  for (const Entry& entry : backends())
    if (entry.automatic) candidates.push_back(&entry);
  // Only what this machine lacks is passed over. A damaged bundle or a failed probe is an error.
  for (size_t index = 0; index + 1 < candidates.size(); ++index) {
    try {
      return open_entry(*candidates[index], bundle, options);
    } catch (const Failure& failure) {
      if (failure.status != VB_UNAVAILABLE) throw;
      passed_over += std::string("Not using the ") + candidates[index]->name + " backend. " + failure.what() + "\n";
    }
  }
  return open_entry(*candidates.back(), bundle, options);
}

}  // namespace

std::unique_ptr<Backend> open_backend(const Bundle& bundle, const BackendOptions& options, std::string& passed_over) {
  if (options.name == "auto") return open_fastest(bundle, options, passed_over);
  std::string names = "auto";
  for (const Entry& entry : backends()) {
    if (options.name == entry.name) return open_entry(entry, bundle, options);
    names += std::string(", ") + entry.name;
  }
  fail(VB_INVALID_ARGUMENT, "Unknown backend '", options.name, "'. Choose from: ", names, ".");
}

#ifndef VISIONBRIDGE_TENSORRT
std::unique_ptr<Backend> open_tensorrt(const Bundle&, const BackendOptions&) {
  fail(VB_UNAVAILABLE, "This library was built without TensorRT. Build it again with -DTensorRT_ROOT.");
}
#endif

void Backend::upload(const float*, size_t, const OnDevice&) const {
  fail(VB_UNAVAILABLE, "Only the tensorrt backend writes into GPU memory, and this is ", name, ".");
}

void Backend::self_check(const Bundle& bundle) { check_probes(bundle, *this, true); }

std::string require_gpu(int index) {
  void* const driver = nvidia_driver();
  auto call = [&](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name));
    if (const int status = function ? function(arguments...) : -1)
      fail(VB_UNAVAILABLE, "GPU ", index, " cannot be used: the NVIDIA driver gave error ", status, ".");
  };
  int device = 0, major = 0, minor = 0;
  call("cuInit", 0u);
  call("cuDeviceGet", &device, index);
  call("cuDeviceGetAttribute", &major, 75, device);  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  call("cuDeviceGetAttribute", &minor, 76, device);
  return "sm" + std::to_string(major) + std::to_string(minor);
}

}  // namespace vb
