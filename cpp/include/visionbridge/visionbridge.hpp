// C++ classes over the C interface, which free their handles and throw on failure. They are all inline, so the library
// exports only C. visionbridge.h describes each call.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "visionbridge/visionbridge.h"

namespace visionbridge {

class Error : public std::runtime_error {
 public:
  Error(vb_status status, const char* message) : std::runtime_error(message), status(status) {}
  vb_status status;
};

inline void check(vb_status status) {
  if (status != VB_OK) throw Error(status, vb_last_error());
}

// Neither copies its data.
inline vb_image file_bytes(std::string_view bytes) { return {bytes.data(), bytes.size(), 0, 0, 0}; }
inline vb_image rgb_pixels(const uint8_t* pixels, size_t width, size_t height) {
  return {pixels, width * height * 3, width, height, 0};
}

class Batch {
 public:
  const std::vector<vb_shape>& shapes() const { return shapes_; }
  size_t values() const { return values_; }
  const vb_batch* get() const { return handle_.get(); }

 private:
  friend class Encoder;
  explicit Batch(vb_batch* handle) : handle_(handle, vb_batch_free) {
    const vb_shape* shapes = nullptr;
    size_t count = 0;
    check(vb_batch_shapes(handle, &shapes, &count, &values_));
    shapes_.assign(shapes, shapes + count);
  }
  std::unique_ptr<vb_batch, void (*)(vb_batch*)> handle_;
  std::vector<vb_shape> shapes_;
  size_t values_ = 0;
};

struct Features {
  std::vector<vb_shape> shapes;
  std::vector<float> rows;  // the images' embeddings, one image after another
};

// What an LLM needs beside its embeddings.
struct Extras {
  std::vector<int64_t> positions, token_types;
  std::vector<float> deepstack;
};

class Encoder {
 public:
  explicit Encoder(const std::string& bundle, const vb_options& options = {}) {
    vb_encoder* handle = nullptr;
    check(vb_open(bundle.c_str(), &options, &handle));
    handle_.reset(handle);
    check(vb_get_info(handle, &info_));
  }

  const vb_info& info() const { return info_; }
  const vb_encoder* get() const { return handle_.get(); }

  vb_shape count_tokens(size_t width, size_t height) const {
    vb_shape shape{};
    check(vb_count_tokens(get(), width, height, &shape));
    return shape;
  }

  Batch prepare(const std::vector<vb_image>& images, const vb_prepare_options& options = {}) const {
    vb_batch* batch = nullptr;
    check(vb_prepare(get(), images.data(), images.size(), &options, &batch));
    return Batch(batch);
  }

  void encode(const Batch& batch, float* rows, size_t capacity) const {
    check(vb_encode(get(), batch.get(), rows, capacity));
  }

  void encode_device(const Batch& batch, float* rows, size_t capacity, void* stream) const {
    check(vb_encode_device(get(), batch.get(), rows, capacity, stream));
  }

  Features encode(const std::vector<vb_image>& images, const vb_prepare_options& options = {}) const {
    Batch batch = prepare(images, options);
    Features features{batch.shapes(), std::vector<float>(batch.values())};
    encode(batch, features.rows.data(), features.rows.size());
    return features;
  }

  std::string placeholder_text(const vb_shape& shape) const {
    return text_of([&](auto... buffer) { return vb_placeholder_text(get(), &shape, buffer...); });
  }

  std::string expand_prompt(const std::string& prompt, const std::vector<vb_shape>& shapes) const {
    return text_of([&](auto... buffer) {
      return vb_expand_prompt(get(), prompt.c_str(), shapes.data(), shapes.size(), buffer...);
    });
  }

  bool needs_special_tokens(const std::string& expanded) const {
    int32_t needs = 0;
    check(vb_needs_special_tokens(get(), expanded.c_str(), &needs));
    return needs;
  }

  // `embeddings`, [ids, hidden_size], already holds the text's.
  Extras stitch(const std::vector<int64_t>& ids, const Features& features, float* embeddings, size_t capacity) const {
    Extras extras{std::vector<int64_t>(info_.position_axes * ids.size()), std::vector<int64_t>(ids.size()),
                  std::vector<float>(info_.deepstack * ids.size() * info_.hidden_size)};
    const vb_stitch_arguments arguments{ids.data(),
                                        ids.size(),
                                        features.shapes.data(),
                                        features.shapes.size(),
                                        features.rows.data(),
                                        features.rows.size(),
                                        VB_FLOAT32,
                                        embeddings,
                                        capacity,
                                        extras.deepstack.data(),
                                        extras.deepstack.size(),
                                        extras.positions.data(),
                                        extras.positions.size(),
                                        extras.token_types.data(),
                                        extras.token_types.size()};
    check(vb_stitch(get(), &arguments));
    return extras;
  }

 private:
  template <class Write>
  static std::string text_of(Write write) {
    size_t needed = 0;
    if (vb_status status = write(nullptr, size_t{0}, &needed); status != VB_BUFFER_TOO_SMALL) check(status);
    std::string text(needed, '\0');
    check(write(text.data(), text.size(), &needed));
    text.pop_back();
    return text;
  }

  std::unique_ptr<vb_encoder, void (*)(vb_encoder*)> handle_{nullptr, vb_close};
  vb_info info_{};
};

}  // namespace visionbridge
