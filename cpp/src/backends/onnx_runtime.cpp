// The cpu and cuda backends.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <set>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "backends/backend.hpp"
#include "error.hpp"

namespace vb {
namespace {

// Input values in one batch. On a CPU more than one 512 x 512 tile is no faster, and only takes more memory.
constexpr int64_t kCpuBatchValues = 1 << 20, kGpuBatchValues = 24 << 20;

// Microsoft's builds send telemetry unless this is set before they start.
[[maybe_unused]] const int kNoTelemetry = setenv("ORT_DISABLE_TELEMETRY", "1", 0);

// On x86 without VNNI, the usual INT8 kernel saturates.
bool int8_saturates() {
#ifdef __x86_64__
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  const bool avx_vnni = eax & 1 << 4;
  return !avx_vnni && !__builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

// Before 1.30, ONNX Runtime corrupts its heap as it converts our weights for the exact kernel.
void use_exact_int8(Ort::SessionOptions& options) {
  std::pair<int, int> version;
  std::sscanf(Ort::GetVersionString().c_str(), "%d.%d", &version.first, &version.second);
  if (version < std::pair(1, 30))
    fail(VB_UNAVAILABLE, "On this processor, which has no VNNI, int8 needs ONNX Runtime 1.30 or newer, and this is ",
         Ort::GetVersionString(), ". Link to a newer one, as scripts/build-cpp does, or use fp32.");
  options.AddConfigEntry("session.x64quantprecision", "1");
}

class OnnxRuntime : public Backend {
 public:
  OnnxRuntime(const Bundle& bundle, const BackendOptions& given, const std::filesystem::path& weights, bool on_gpu)
      : Backend(given), input_(bundle.manifest().inputs[0].name), output_(bundle.manifest().output), on_gpu_(on_gpu) {
    environment_.DisableTelemetryEvents();
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(int(given.threads)).DisableMemPattern();
    // As the Python runtime sets them.
    for (const char* entry : {"session.force_spinning_stop", "session.disable_quant_qdq"})
      options.AddConfigEntry(entry, "1");
    if (precision == "int8" && int8_saturates()) use_exact_int8(options);
    options.AddConfigEntry("session.intra_op.spin_duration_us", "20");
    if (on_gpu_) {
      Ort::CUDAProviderOptions cuda;
      cuda.Update({{"device_id", std::to_string(given.device)}, {"use_tf32", "0"}});  // TF32 would miss the FP32 gate
      options.AppendExecutionProvider_CUDA_V2(*cuda).AddConfigEntry("session.record_ep_graph_assignment_info", "1");
    }
    const Variant& variant = bundle.manifest().variants.at(precision);
    if (weights.empty()) {
      weights_ = bundle.read(variant.weights);
      options.AddExternalInitializersFromFilesInMemory({variant.weights}, {weights_.data()}, {weights_.size()});
      options.AddConfigEntry("session.use_external_initializer_file_buffers_directly", "1");
    } else {
      options.AddConfigEntry("session.model_external_initializers_file_folder_path", weights.parent_path().c_str());
    }
    const std::string graph = bundle.read(variant.runtime_graph);
    session_ = Ort::Session(environment_, graph.data(), graph.size(), options);
    if (on_gpu_) refuse_cpu();
  }

  int64_t max_batch(const Shape& item) const override {
    return std::max<int64_t>((on_gpu_ ? kGpuBatchValues : kCpuBatchValues) / volume(item), 1);
  }

  void run(const Batch& batch) const override {
    try {
      const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
      auto tensor = [&](const auto* data, const Shape& shape) {
        using Element = std::remove_const_t<std::remove_pointer_t<decltype(data)>>;
        return Ort::Value::CreateTensor(host, const_cast<Element*>(data), volume(shape), shape.data(), shape.size());
      };
      std::vector<const char*> names{input_.c_str()};
      std::vector<Ort::Value> inputs;
      inputs.push_back(tensor(batch.pixels, batch.shape));
      for (const Table& table : batch.tables) {
        names.push_back(table.name.c_str());
        inputs.push_back(tensor(table.values.data(), table.shape));
      }
      const char* output = output_.c_str();
      Ort::Value embeddings = tensor(batch.embeddings, batch.embeddings_shape);
      session_.Run(Ort::RunOptions{nullptr}, names.data(), inputs.data(), inputs.size(), &output, &embeddings, 1);
    } catch (const Ort::Exception& error) {
      fail(VB_BACKEND_FAILED, "ONNX Runtime failed: ", error.what());
    }
  }

  void self_check(const Bundle& bundle) override {
    // Export has checked FP32 on a CPU already. INT8 is checked again, since integer kernels differ between processors.
    if (on_gpu_ || precision != "fp32") check_probes(bundle, *this, on_gpu_);
  }

 private:
  // Asked for CUDA, ONNX Runtime puts on the CPU whatever it cannot run there.
  void refuse_cpu() const {
    const std::set<std::string> heavy{
        "MatMul", "Gemm", "Conv", "Attention", "MultiHeadAttention", "LayerNormalization"};
    for (const auto& part : session_.GetEpGraphAssignmentInfo())
      for (const auto& node : part.GetNodes())
        if (part.GetEpName() != "CUDAExecutionProvider" && heavy.count(node.GetOperatorType()))
          fail(VB_UNAVAILABLE, "This ONNX Runtime would run ", node.GetOperatorType(), " on the CPU. Upgrade it.");
  }

  std::string input_, output_, weights_;
  bool on_gpu_;
  Ort::Env environment_{ORT_LOGGING_LEVEL_FATAL, "visionbridge"};  // its errors reach us as exceptions
  mutable Ort::Session session_{nullptr};
};

std::unique_ptr<Backend> open_session(const Bundle& bundle, const BackendOptions& options, bool on_gpu) {
  const Variant& variant = bundle.manifest().variants.at(options.precision);
  // ONNX Runtime keeps parts of the file mapped while it runs, so it gets a copy.
  const TemporaryCopy weights(bundle, variant.weights);
  // The weights' checksum is compared while they load. If both fail, the checksum's error is the one reported.
  auto check = std::async(std::launch::async, [&] {
    if (!weights.path().empty()) bundle.check(variant.weights, weights.path());
  });
  std::unique_ptr<Backend> backend;
  try {
    backend = std::make_unique<OnnxRuntime>(bundle, options, weights.path(), on_gpu);
  } catch (const Ort::Exception& error) {
    check.get();
    fail(VB_UNAVAILABLE, "ONNX Runtime cannot load the graph: ", error.what());
  }
  check.get();
  return backend;
}

}  // namespace

std::unique_ptr<Backend> open_cpu(const Bundle& bundle, const BackendOptions& options) {
  return open_session(bundle, options, false);
}

std::unique_ptr<Backend> open_cuda(const Bundle& bundle, const BackendOptions& options) {
  const auto providers = Ort::GetAvailableProviders();
  if (!std::count(providers.begin(), providers.end(), "CUDAExecutionProvider"))
    fail(VB_UNAVAILABLE, "This ONNX Runtime was built without CUDA.");
  require_gpu(options.device);
  return open_session(bundle, options, true);
}

}  // namespace vb
