// The tensorrt backend.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <functional>
#include <mutex>

#include "backends/backend.hpp"
#include "error.hpp"

namespace vb {
namespace {

constexpr size_t kWorkers = 2;  // two keep the GPU busy while one call is on the host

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

// Makes a GPU current until the end of a scope, since the caller's thread may be working with another.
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

// The stream, buffers and contexts that one call uses. There is a context for each profile. Only one of them runs at a
// time, so they share the working memory.
struct Worker {
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream{nullptr, cudaStreamDestroy};
  Buffer workspace;
  std::map<std::string, Buffer> tensors;
  std::map<int, std::unique_ptr<nvinfer1::IExecutionContext>> contexts;
};

class TensorRt : public Backend {
 public:
  TensorRt(const Bundle& bundle, const BackendOptions& options, const Engine& record, const std::string& remedy)
      : Backend(options),
        input_(bundle.manifest().inputs[0].name),
        output_(bundle.manifest().output),
        largest_(record.largest),
        device_(options.device) {
    const std::string serialized = bundle.read(record.file);
    const CurrentDevice current(device_);
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    if (runtime_) engine_.reset(runtime_->deserializeCudaEngine(serialized.data(), serialized.size()));
    if (!engine_) fail(VB_UNAVAILABLE, "TensorRT cannot run the engine ", record.file, ": ", Log::last, " ", remedy);
    if (size_t(engine_->getNbOptimizationProfiles()) != largest_.size())
      bundle.damaged(record.file + " has other profiles");
    for (size_t worker = 0; worker < kWorkers; ++worker) {
      idle_.push_back(std::make_unique<Worker>());
      idle_.back()->workspace.reserve(size_t(engine_->getDeviceMemorySizeV2()));  // fail at load, not under load
    }
  }

  int64_t max_batch(const Shape& item) const override {
    const int profile = profile_of(item);
    return profile < 0 ? 0 : largest_[profile][0];
  }

  void run(const Batch& batch) const override {
    const CurrentDevice current(device_);
    const std::shared_ptr<Worker> worker = take();
    if (!worker->stream) {
      cudaStream_t own = nullptr;
      cuda(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
      worker->stream.reset(own);
    }
    const cudaStream_t stream = batch.device ? static_cast<cudaStream_t>(batch.device->stream) : worker->stream.get();
    try {
      enqueue(batch, *worker, stream);
    } catch (...) {
      cudaStreamSynchronize(stream);  // the worker's buffers may be in use
      throw;
    }
    cuda(cudaStreamSynchronize(stream));
  }

  void upload(const float* embeddings, size_t values, const OnDevice& target) const override {
    const CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(target.stream);
    if (values)
      cuda(cudaMemcpyAsync(target.embeddings, embeddings, values * sizeof(float), cudaMemcpyHostToDevice, stream));
    cuda(cudaStreamSynchronize(stream));
  }

  // Each profile has kernels of its own, and the probes are small enough that they would all take the first.
  void self_check(const Bundle& bundle) override {
    for (only_profile_ = int(largest_.size()) - 1; only_profile_ >= 0; --only_profile_) Backend::self_check(bundle);
  }

 private:
  // The profile that takes the largest batch of these items.
  int profile_of(const Shape& item) const {
    int best = -1;
    for (int index = 0; index < int(largest_.size()); ++index) {
      const Shape& largest = largest_[index];
      if ((only_profile_ >= 0 && index != only_profile_) || largest.size() != item.size() + 1) continue;
      const bool fits = std::equal(item.begin(), item.end(), largest.begin() + 1, std::less_equal<>());
      if (fits && (best < 0 || largest[0] > largest_[best][0])) best = index;
    }
    return best;
  }

  std::shared_ptr<Worker> take() const {
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return !idle_.empty(); });
    Worker* worker = idle_.back().release();
    idle_.pop_back();
    lock.unlock();
    return {worker, [this](Worker* used) {
              const std::lock_guard guard(mutex_);
              idle_.emplace_back(used);
              returned_.notify_one();
            }};
  }

  nvinfer1::IExecutionContext& context_of(Worker& worker, int profile, cudaStream_t stream) const {
    auto& kept = worker.contexts[profile];
    if (!kept) {
      const std::lock_guard guard(mutex_);  // making a context changes the engine
      std::unique_ptr<nvinfer1::IExecutionContext> context(
          engine_->createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED));
      require(context && (!profile || context->setOptimizationProfileAsync(profile, stream)));
      const int64_t bytes = engine_->getDeviceMemorySizeV2();
      context->setDeviceMemoryV2(worker.workspace.reserve(size_t(bytes)), bytes);
      kept = std::move(context);
    }
    return *kept;
  }

  void enqueue(const Batch& batch, Worker& worker, cudaStream_t stream) const {
    const int profile = profile_of({batch.shape.begin() + 1, batch.shape.end()});
    require(profile >= 0);
    nvinfer1::IExecutionContext& context = context_of(worker, profile, stream);
    auto feed = [&](const std::string& name, const Shape& shape, const void* data, size_t element) {
      nvinfer1::Dims dims{int32_t(shape.size()), {}};
      require(shape.size() <= nvinfer1::Dims::MAX_DIMS);
      std::copy(shape.begin(), shape.end(), dims.d);
      void* memory = worker.tensors[name].reserve(volume(shape) * element);
      cuda(cudaMemcpyAsync(memory, data, volume(shape) * element, cudaMemcpyHostToDevice, stream));
      require(context.setInputShape(name.c_str(), dims) && context.setTensorAddress(name.c_str(), memory));
    };
    feed(input_, batch.shape, batch.pixels, 1);
    for (const Table& table : batch.tables) feed(table.name, table.shape, table.values.data(), sizeof(int32_t));
    const nvinfer1::Dims dims = context.getTensorShape(output_.c_str());
    if (dims.nbDims != 3 || Shape(dims.d, dims.d + 3) != batch.embeddings_shape)
      fail(VB_BACKEND_FAILED, "The engine's embeddings do not have the shape that the manifest gives.");
    // Not straight into the caller's memory, which need not be aligned as TensorRT requires.
    const size_t bytes = volume(batch.embeddings_shape) * sizeof(float);
    void* embeddings = worker.tensors[output_].reserve(bytes);
    require(context.setTensorAddress(output_.c_str(), embeddings) && context.enqueueV3(stream));
    if (batch.device)
      cuda(cudaMemcpyAsync(batch.device->embeddings, embeddings, bytes, cudaMemcpyDeviceToDevice, stream));
    cuda(cudaMemcpyAsync(batch.embeddings, embeddings, bytes, cudaMemcpyDeviceToHost, stream));
  }

  static void require(bool done) {
    if (!done) fail(VB_BACKEND_FAILED, "TensorRT failed: ", Log::last);
  }

  std::string input_, output_;
  std::vector<Shape> largest_;
  int device_;
  int only_profile_ = -1;  // during the self-check, the one profile to use
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  mutable std::mutex mutex_;
  mutable std::condition_variable returned_;
  mutable std::vector<std::unique_ptr<Worker>> idle_;
};

}  // namespace

std::unique_ptr<Backend> open_tensorrt(const Bundle& bundle, const BackendOptions& options) {
  const std::string& precision = options.precision;
  const int32_t number = getInferLibVersion();
  const std::string version = std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) + "." +
                              std::to_string(number % 100) + ".";
  const std::string remedy = "With this TensorRT and GPU, run: visionbridge build BUNDLE --precision " + precision;
  std::string target = "this GPU", others;
  for (const Engine& record : bundle.manifest().engines) {
    if (record.precision != precision) continue;
    const bool loadable = record.library == "tensorrt" && (record.version + ".").rfind(version, 0) == 0;
    if (loadable) target = require_gpu(options.device);
    if (!loadable || record.target != target) {
      others += " " + record.file + " is for " + record.library + " " + record.version + " on " + record.target + ".";
      continue;
    }
    return std::make_unique<TensorRt>(bundle, options, record, remedy);
  }
  fail(VB_UNAVAILABLE, "The bundle has no ", precision, " engine for TensorRT ", version, "x on ", target, ".", others,
       " ", remedy);
}

}  // namespace vb
