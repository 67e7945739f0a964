// The tensorrt backend.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <mutex>

#include "backend.hpp"
#include "error.hpp"

namespace vb {
namespace {

constexpr size_t kLanes = 2;  // two keep the GPU busy while one call is on the host

void cuda(cudaError_t status) {
  if (status != cudaSuccess)
    fail(status == cudaErrorMemoryAllocation ? VB_OUT_OF_MEMORY : VB_BACKEND_FAILED,
         "CUDA failed: ", cudaGetErrorString(status));
}

// TensorRT returns false or null, and says why only here.
struct Log : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) std::snprintf(last, sizeof last, "%s", message);
  }
  static inline thread_local char last[1024] = "it logged no cause";
} logger;

// For the length of a scope. The caller's thread may be working with another GPU.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) {
    cuda(cudaGetDevice(&previous_));
    cuda(cudaSetDevice(device));
  }
  ~CurrentDevice() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

// GPU memory that only grows.
class Buffer {
 public:
  void* reserve(size_t bytes) {
    if (bytes > size_) {
      memory_.reset();
      size_ = 0;
      void* memory = nullptr;
      cuda(cudaMalloc(&memory, bytes));
      memory_.reset(memory);
      size_ = bytes;
    }
    return memory_.get();
  }

 private:
  std::unique_ptr<void, cudaError_t (*)(void*)> memory_{nullptr, cudaFree};
  size_t size_ = 0;
};

// What one call uses. Its contexts, one for each profile, take turns, and so share their working memory.
struct Lane {
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream{nullptr, cudaStreamDestroy};
  Buffer workspace;
  std::map<std::string, Buffer> tensors;
  std::map<int, std::unique_ptr<nvinfer1::IExecutionContext>> contexts;
};

class TensorRt : public Backend {
 public:
  TensorRt(const Bundle& bundle, const Engine& record, int device, const std::string& remedy)
      : input_(bundle.manifest().input), output_(bundle.manifest().output), largest_(record.largest), device_(device) {
    const std::string plan = bundle.read(record.file);
    const CurrentDevice current(device);
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    if (runtime_) engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    if (!engine_) fail(VB_UNAVAILABLE, "TensorRT cannot run the engine ", record.file, ": ", Log::last, " ", remedy);
    if (size_t(engine_->getNbOptimizationProfiles()) != largest_.size())
      bundle.damaged(record.file + " has other profiles");
    for (size_t lane = 0; lane < kLanes; ++lane) {
      idle_.push_back(std::make_unique<Lane>());
      idle_.back()->workspace.reserve(size_t(engine_->getDeviceMemorySizeV2()));  // now, and not under the first burst
    }
  }

  int64_t max_batch(const Shape& item) const override {
    const int profile = profile_of(item);
    return profile < 0 ? 0 : largest_[profile][0];
  }

  void run(const Pass& pass) const override {
    const CurrentDevice current(device_);
    const std::shared_ptr<Lane> lane = take();
    if (!lane->stream) {
      cudaStream_t own = nullptr;
      cuda(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
      lane->stream.reset(own);
    }
    const cudaStream_t stream = pass.device ? static_cast<cudaStream_t>(pass.device->stream) : lane->stream.get();
    try {
      enqueue(pass, *lane, stream);
    } catch (...) {
      cudaStreamSynchronize(stream);  // the lane's buffers may be in use
      throw;
    }
    cuda(cudaStreamSynchronize(stream));
  }

  void upload(const float* rows, size_t values, const OnDevice& target) const override {
    const CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(target.stream);
    if (values) cuda(cudaMemcpyAsync(target.rows, rows, values * sizeof(float), cudaMemcpyHostToDevice, stream));
    cuda(cudaStreamSynchronize(stream));
  }

  // While the engine is being proven, the one profile to use.
  int only_profile = -1;

 private:
  // The one that takes the largest batch of these items.
  int profile_of(const Shape& item) const {
    int best = -1;
    for (int index = 0; index < int(largest_.size()); ++index) {
      const Shape& largest = largest_[index];
      if ((only_profile >= 0 && index != only_profile) || largest.size() != item.size() + 1) continue;
      const bool fits = std::equal(item.begin(), item.end(), largest.begin() + 1, std::less_equal<>());
      if (fits && (best < 0 || largest[0] > largest_[best][0])) best = index;
    }
    return best;
  }

  std::shared_ptr<Lane> take() const {
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return !idle_.empty(); });
    Lane* lane = idle_.back().release();
    idle_.pop_back();
    lock.unlock();
    return {lane, [this](Lane* used) {
              const std::lock_guard guard(mutex_);
              idle_.emplace_back(used);
              returned_.notify_one();
            }};
  }

  nvinfer1::IExecutionContext& context_of(Lane& lane, int profile, cudaStream_t stream) const {
    auto& kept = lane.contexts[profile];
    if (!kept) {
      const std::lock_guard guard(mutex_);  // making one changes the engine
      std::unique_ptr<nvinfer1::IExecutionContext> context(
          engine_->createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED));
      require(context && (!profile || context->setOptimizationProfileAsync(profile, stream)));
      const int64_t bytes = engine_->getDeviceMemorySizeV2();
      context->setDeviceMemoryV2(lane.workspace.reserve(size_t(bytes)), bytes);
      kept = std::move(context);
    }
    return *kept;
  }

  void enqueue(const Pass& pass, Lane& lane, cudaStream_t stream) const {
    const int profile = profile_of({pass.shape.begin() + 1, pass.shape.end()});
    require(profile >= 0);
    nvinfer1::IExecutionContext& context = context_of(lane, profile, stream);
    auto feed = [&](const std::string& name, const Shape& shape, const void* data, size_t element) {
      nvinfer1::Dims dims{int32_t(shape.size()), {}};
      require(shape.size() <= nvinfer1::Dims::MAX_DIMS);
      std::copy(shape.begin(), shape.end(), dims.d);
      void* memory = lane.tensors[name].reserve(volume(shape) * element);
      cuda(cudaMemcpyAsync(memory, data, volume(shape) * element, cudaMemcpyHostToDevice, stream));
      require(context.setInputShape(name.c_str(), dims) && context.setTensorAddress(name.c_str(), memory));
    };
    feed(input_, pass.shape, pass.pixels, 1);
    for (const Table& table : pass.tables) feed(table.name, table.shape, table.values.data(), sizeof(int32_t));
    const nvinfer1::Dims dims = context.getTensorShape(output_.c_str());
    if (dims.nbDims != 3 || Shape(dims.d, dims.d + 3) != pass.rows_shape)
      fail(VB_BACKEND_FAILED, "The engine's rows do not have the shape that the manifest gives.");
    // Not straight into the caller's memory, which need not be aligned as TensorRT requires.
    const size_t bytes = volume(pass.rows_shape) * sizeof(float);
    void* rows = lane.tensors[output_].reserve(bytes);
    require(context.setTensorAddress(output_.c_str(), rows) && context.enqueueV3(stream));
    if (pass.device) cuda(cudaMemcpyAsync(pass.device->rows, rows, bytes, cudaMemcpyDeviceToDevice, stream));
    cuda(cudaMemcpyAsync(pass.rows, rows, bytes, cudaMemcpyDeviceToHost, stream));
  }

  static void require(bool done) {
    if (!done) fail(VB_BACKEND_FAILED, "TensorRT failed: ", Log::last);
  }

  std::string input_, output_;
  std::vector<Shape> largest_;
  int device_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  mutable std::mutex mutex_;
  mutable std::condition_variable returned_;
  mutable std::vector<std::unique_ptr<Lane>> idle_;
};

}  // namespace

std::unique_ptr<Backend> open_tensorrt(const Bundle& bundle, const std::string& precision, int device) {
  const int32_t number = getInferLibVersion();
  const std::string version = std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) + "." +
                              std::to_string(number % 100) + ".";
  const std::string remedy = "With this TensorRT and GPU, run: visionbridge build BUNDLE --precision " + precision;
  std::string target = "this GPU", others;
  for (const Engine& record : bundle.manifest().engines) {
    if (record.precision != precision) continue;
    const bool loadable = record.library == "tensorrt" && (record.version + ".").rfind(version, 0) == 0;
    if (loadable) target = require_gpu(device);
    if (!loadable || record.target != target) {
      others += " " + record.file + " is for " + record.library + " " + record.version + " on " + record.target + ".";
      continue;
    }
    auto backend = std::make_unique<TensorRt>(bundle, record, device, remedy);
    backend->name = "tensorrt";
    backend->precision = precision;
    // Each profile has kernels of its own, and the probes are small enough that they would all take the first.
    for (backend->only_profile = int(record.largest.size()) - 1; backend->only_profile >= 0; --backend->only_profile)
      prove(bundle, *backend);
    return backend;
  }
  fail(VB_UNAVAILABLE, "The bundle has no ", precision, " engine for TensorRT ", version, "x on ", target, ".", others,
       " ", remedy);
}

}  // namespace vb
