// Turns the names of a backend and a precision into a loaded tower.
#include <dlfcn.h>

#include "backend.hpp"
#include "error.hpp"

namespace vb {
namespace {

// Loading the driver does not start CUDA.
void* require_driver() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) fail(VB_UNAVAILABLE, "No GPU was found: there is no NVIDIA driver. Use the cpu backend.");
  return driver;
}

std::unique_ptr<Backend> open_named(const Bundle& bundle, const std::string& name, std::string precision, int device,
                                    size_t threads) {
  if (name != "cpu") require_driver();
  if (precision == "auto") precision = name != "cpu" && bundle.manifest().variants.count("fp16") ? "fp16" : "fp32";
  if (!bundle.manifest().variants.count(precision))
    fail(VB_UNAVAILABLE, "The bundle has no ", precision, " variant. Export it again with --precision ", precision,
         ".");
  if (name == "tensorrt") return open_tensorrt(bundle, precision, device);
  if (precision != "fp32" && precision != (name == "cpu" ? "int8" : "fp16"))
    fail(VB_UNAVAILABLE, "The ", name, " backend cannot compute in ", precision,
         ". Use fp32, or the tensorrt backend.");
  return open_onnx_runtime(bundle, precision, name == "cpu" ? -1 : device, threads);
}

}  // namespace

#ifndef VISIONBRIDGE_TENSORRT
std::unique_ptr<Backend> open_tensorrt(const Bundle&, const std::string&, int) {
  fail(VB_UNAVAILABLE, "This library was built without TensorRT. Build it again with -DTensorRT_ROOT.");
}
#endif

std::string require_gpu(int index) {
  void* const driver = require_driver();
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

std::unique_ptr<Backend> open_backend(const Bundle& bundle, const std::string& name, const std::string& precision,
                                      int device, size_t threads, std::string& passed_over) {
  if (name == "cpu" || name == "cuda" || name == "tensorrt")
    return open_named(bundle, name, precision, device, threads);
  if (name != "auto")
    fail(VB_INVALID_ARGUMENT, "Unknown backend '", name, "'. Choose from: auto, tensorrt, cuda, cpu.");
  if (device) require_gpu(device);
  // Only what this machine lacks is passed over. A damaged bundle or a failed probe is an error.
  for (const std::string faster : {"tensorrt", "cuda"}) {
    try {
      return open_named(bundle, faster, precision, device, threads);
    } catch (const Failure& failure) {
      if (failure.status != VB_UNAVAILABLE) throw;
      passed_over += "Not using the " + faster + " backend. " + failure.what() + "\n";
    }
  }
  return open_named(bundle, "cpu", precision, device, threads);
}

}  // namespace vb
