// C++ classes over the C interface, which free their handles and throw on failure. They are all inline, so the library
// exports only C. visionbridge.h describes each call.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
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

// An image or a video. It does not copy their pixels.
class Media {
 public:
  static Media image(const vb_image& image) { return Media(false, {image}, {}); }
  static Media video(std::vector<vb_image> frames, std::vector<double> timestamps) {
    if (frames.size() != timestamps.size())
      throw Error(VB_INVALID_ARGUMENT, ("The video has " + std::to_string(frames.size()) + " frames and " +
                                        std::to_string(timestamps.size()) + " timestamps.")
                                           .c_str());
    return Media(true, std::move(frames), std::move(timestamps));
  }
  vb_media get() const { return {is_video_, images_.data(), images_.size(), is_video_ ? timestamps_.data() : nullptr}; }

 private:
  Media(bool is_video, std::vector<vb_image> images, std::vector<double> timestamps)
      : is_video_(is_video), images_(std::move(images)), timestamps_(std::move(timestamps)) {}
  bool is_video_;
  std::vector<vb_image> images_;
  std::vector<double> timestamps_;
};

struct MediaShape {
  vb_shape shape;
  std::vector<double> timestamps;  // empty for an image
  vb_media_shape get() const { return {shape, timestamps.size(), timestamps.data()}; }
};

class Batch {
 public:
  const std::vector<vb_shape>& shapes() const { return shapes_; }
  size_t values() const { return values_; }
  const vb_batch* get() const { return handle_.get(); }

  std::vector<MediaShape> media_shapes() const {
    const vb_media_shape* shapes = nullptr;
    size_t count = 0, values = 0;
    check(vb_batch_media_shapes(get(), &shapes, &count, &values));
    std::vector<MediaShape> copies;
    for (const vb_media_shape* one = shapes; one < shapes + count; ++one)
      copies.push_back({one->shape, {one->timestamps, one->timestamps + one->frames}});
    return copies;
  }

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

struct MediaFeatures {
  std::vector<MediaShape> shapes;
  std::vector<float> rows;  // the embeddings, one image or video after another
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
    std::vector<vb_media_shape> shapes;
    for (const vb_shape& shape : features.shapes) shapes.push_back({shape, 0, nullptr});
    return stitched(ids, shapes, features.rows, embeddings, capacity);
  }

  // The calls for video have names of their own, since an overload would make a braced argument ambiguous.

  vb_video_info video_info() const {
    vb_video_info info{};
    check(vb_get_video_info(get(), &info));
    return info;
  }

  vb_shape count_video_tokens(size_t width, size_t height, size_t frames) const {
    vb_shape shape{};
    check(vb_count_video_tokens(get(), width, height, frames, &shape));
    return shape;
  }

  Batch prepare_media(const std::vector<Media>& media, const vb_prepare_options& options = {}) const {
    vb_batch* batch = nullptr;
    check(vb_prepare_media(get(), views_of<vb_media>(media).data(), media.size(), &options, &batch));
    return Batch(batch);
  }

  MediaFeatures encode_media(const std::vector<Media>& media, const vb_prepare_options& options = {}) const {
    Batch batch = prepare_media(media, options);
    MediaFeatures features{batch.media_shapes(), std::vector<float>(batch.values())};
    encode(batch, features.rows.data(), features.rows.size());
    return features;
  }

  std::string placeholder_text_media(const MediaShape& shape) const {
    const vb_media_shape view = shape.get();
    return text_of([&](auto... buffer) { return vb_placeholder_text_media(get(), &view, buffer...); });
  }

  std::string expand_prompt_media(const std::string& prompt, const std::vector<MediaShape>& shapes) const {
    const auto views = views_of<vb_media_shape>(shapes);
    return text_of([&](auto... buffer) {
      return vb_expand_prompt_media(get(), prompt.c_str(), views.data(), views.size(), buffer...);
    });
  }

  Extras stitch_media(const std::vector<int64_t>& ids, const MediaFeatures& features, float* embeddings,
                      size_t capacity) const {
    return stitched(ids, views_of<vb_media_shape>(features.shapes), features.rows, embeddings, capacity);
  }

 private:
  Extras stitched(const std::vector<int64_t>& ids, const std::vector<vb_media_shape>& shapes,
                  const std::vector<float>& rows, float* embeddings, size_t capacity) const {
    Extras extras{std::vector<int64_t>(info_.position_axes * ids.size()), std::vector<int64_t>(ids.size()),
                  std::vector<float>(info_.deepstack * ids.size() * info_.hidden_size)};
    const vb_stitch_arguments arguments{ids.data(),
                                        ids.size(),
                                        nullptr,
                                        shapes.size(),
                                        rows.data(),
                                        rows.size(),
                                        VB_FLOAT32,
                                        embeddings,
                                        capacity,
                                        extras.deepstack.data(),
                                        extras.deepstack.size(),
                                        extras.positions.data(),
                                        extras.positions.size(),
                                        extras.token_types.data(),
                                        extras.token_types.size()};
    check(vb_stitch_media(get(), &arguments, shapes.data()));
    return extras;
  }

  template <class View, class Owner>
  static std::vector<View> views_of(const std::vector<Owner>& owners) {
    std::vector<View> views;
    for (const Owner& owner : owners) views.push_back(owner.get());
    return views;
  }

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
