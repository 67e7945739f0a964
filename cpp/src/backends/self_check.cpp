// The self-check: runs the bundle's probes through a backend, and compares its embeddings with PyTorch's.
#include <cmath>
#include <cstring>

#include "backends/backend.hpp"
#include "error.hpp"

namespace vb {
namespace {

class Safetensors {
 public:
  explicit Safetensors(std::string file) : file_(std::move(file)) {
    uint64_t length = 0;
    if (file_.size() >= 8) std::memcpy(&length, file_.data(), 8);
    if (file_.size() < 8 || length > file_.size() - 8) invalid("its header is too long");
    header_ = Json::parse(file_.substr(8, length)).fields();
    start_ = 8 + length;
  }

  bool has(const std::string& name) const { return header_.count(name); }

  template <class T>
  std::vector<T> read(const std::string& name, Shape& shape) const {
    if (!has(name)) invalid(name + " is missing");
    Record tensor(header_.at(name));
    for (const Json& length : tensor["shape"].list(1)) shape.push_back(length.positive(kLargestInt32));
    const std::vector<Json> offsets = tensor["data_offsets"].list(2, 2);
    const size_t begin = offsets[0].integer(0, INT64_MAX), end = offsets[1].integer(0, INT64_MAX);
    double bytes = sizeof(T);
    for (int64_t length : shape) bytes *= double(length);
    if (begin >= end || end > file_.size() - start_ || bytes != double(end - begin))
      invalid(name + " does not fit the file");
    std::vector<T> values(volume(shape));
    std::memcpy(values.data(), file_.data() + start_ + begin, end - begin);
    return values;
  }

 private:
  std::string file_;
  std::map<std::string, Json> header_;
  size_t start_;
};

struct Probe {
  Shape shape, embeddings_shape;
  std::vector<uint8_t> pixels;
  std::vector<int64_t> tokens;
  std::vector<float> embeddings;
  std::vector<Table> tables;
};

std::vector<Probe> read_probes(const Bundle& bundle) {
  std::string bytes = bundle.read(bundle.manifest().probes);
  std::vector<Probe> probes;
  try {
    const Safetensors file(std::move(bytes));
    for (std::string prefix = "0."; file.has(prefix + "inputs"); prefix = std::to_string(probes.size()) + ".") {
      Probe& probe = probes.emplace_back();
      Shape kept;
      probe.pixels = file.read<uint8_t>(prefix + "inputs", probe.shape);
      probe.tokens = file.read<int64_t>(prefix + "tokens", kept);
      probe.embeddings = file.read<float>(prefix + "rows", probe.embeddings_shape);
      const bool ordered = std::is_sorted(probe.tokens.begin(), probe.tokens.end()) && probe.tokens[0] >= 0 &&
                           probe.tokens.back() < 1 << 20;
      if (!ordered ||
          probe.embeddings_shape != Shape{probe.shape[0], int64_t(probe.tokens.size()), bundle.manifest().hidden_size})
        invalid("its embeddings do not fit its inputs");
      for (const Tensor& input : bundle.manifest().inputs) {
        const std::string& name = input.name;
        if (input.dtype != "int32" || !file.has(prefix + name)) continue;
        Table& table = probe.tables.emplace_back(Table{name, {}, {}});
        table.values = file.read<int32_t>(prefix + name, table.shape);
      }
    }
  } catch (const std::exception& error) {
    bundle.damaged(bundle.manifest().probes + " is not valid (" + error.what() + ")");
  }
  return probes;
}

// Measures as bundle/gates.py does, and judges by the limits that the bundle records for the variant.
class Gate {
 public:
  Gate(const Backend& backend, const std::vector<Limit>& limits) : backend_(backend), limits_(limits) {}

  void add(const float* ours, const float* expected, const std::vector<int64_t>& tokens, int64_t hidden) {
    double our_total = 0, their_total = 0, errors = 0;
    for (int64_t token : tokens) {
      double product = 0, our_square = 0, their_square = 0, distance = 0;
      for (const float *value = ours + token * hidden, *end = value + hidden; value < end; ++value, ++expected) {
        product += double(*value) * *expected;
        our_square += double(*value) * *value;
        their_square += double(*expected) * *expected;
        distance += std::pow(double(*value) - *expected, 2);
      }
      if (!std::isfinite(distance)) refuse("the embeddings hold NaN or infinity");
      const double cosine = distance == 0 ? 1 : share(product, std::sqrt(our_square * their_square));
      const double error = share(std::sqrt(distance), std::sqrt(their_square));
      metrics_[worst_cosine] = count_++ ? std::min(metrics_[worst_cosine], cosine) : cosine;
      raise(relative_error, error);
      cosines_ += cosine;
      errors += error;
      our_total += our_square;
      their_total += their_square;
    }
    raise(mean_relative_error, errors / double(tokens.size()));
    raise(norm_error, share(std::abs(std::sqrt(our_total) - std::sqrt(their_total)), std::sqrt(their_total)));
  }

  void finish() {
    if (!count_) fail(VB_GATE_FAILED, "None of the bundle's probes fits this engine, so it cannot be checked.");
    metrics_[mean_cosine] = cosines_ / double(count_);
    for (const auto& [metric, bound, at_least] : limits_)
      if (const double value = metrics_[metric]; at_least ? value < bound : value > bound)
        refuse(kMetricNames[metric], " is ", value, ", and must be ", at_least ? ">= " : "<= ", bound);
  }

 private:
  static double share(double part, double whole) { return part / std::max(whole, 1e-30); }
  void raise(Metric metric, double value) { metrics_[metric] = std::max(metrics_[metric], value); }
  template <class... Parts>
  void refuse(const Parts&... cause) const {
    fail(VB_GATE_FAILED, "The ", backend_.name, " backend will not serve in ", backend_.precision,
         ", since it does not match PyTorch: ", cause..., ".");
  }

  const Backend& backend_;
  const std::vector<Limit>& limits_;
  std::array<double, kMetrics> metrics_{};
  double cosines_ = 0;
  int64_t count_ = 0;
};

}  // namespace

void check_probes(const Bundle& bundle, const Backend& backend, bool vary_batches) {
  Gate gate(backend, bundle.manifest().variants.at(backend.precision).limits);
  const int64_t hidden = bundle.manifest().hidden_size;
  for (const Probe& probe : read_probes(bundle)) {
    const Shape item(probe.shape.begin() + 1, probe.shape.end());
    const int64_t count = probe.shape[0], limit = backend.max_batch(item), tokens = probe.tokens.back() + 1,
                  size = volume(item);
    auto run = [&](const std::vector<int64_t>& order) {
      if (int64_t(order.size()) > limit) return;
      std::vector<uint8_t> pixels;
      for (int64_t index : order)
        pixels.insert(pixels.end(), &probe.pixels[index * size], &probe.pixels[index * size] + size);
      std::vector<float> embeddings(order.size() * tokens * hidden);
      Shape shape = probe.shape;
      shape[0] = int64_t(order.size());
      backend.run({pixels.data(), shape, probe.tables, embeddings.data(), {shape[0], tokens, hidden}});
      for (size_t place = 0; place < order.size(); ++place)
        gate.add(&embeddings[place * tokens * hidden], &probe.embeddings[order[place] * probe.tokens.size() * hidden],
                 probe.tokens, hidden);
    };
    for (int64_t index = 0; index < count; ++index) run({index});
    if (!vary_batches || !limit) continue;
    // Engines have been right at one batch size and wrong at another.
    std::vector<int64_t> full(limit);
    for (int64_t index = 0; index < limit; ++index) full[index] = index % count;
    for (const std::vector<int64_t>& order : {{0, 0}, {0, count - 1}, {count - 1, 0}, full}) run(order);
  }
  gate.finish();
}

}  // namespace vb
