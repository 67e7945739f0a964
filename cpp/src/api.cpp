// The C interface. No exception gets past this file.
#include <cstdio>
#include <cstring>

#include "encoding.hpp"
#include "error.hpp"
#include "media/decoding.hpp"
#include "media/timestamps.hpp"
#include "parallel.hpp"
#include "prompting/prompts.hpp"

struct vb_encoder {
  std::shared_ptr<const vb::Bundle> bundle;
  std::unique_ptr<vb::Backend> backend;
  std::string passed_over, tokenizer, video_template;
  size_t threads;
};

struct vb_batch {
  vb::PreparedBatch prepared;
};

namespace {

thread_local char last_error[2048];

vb_status failed(vb_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

// Runs `work` if none of `pointers` is null.
template <class Work>
vb_status guarded(std::initializer_list<const void*> pointers, Work work) noexcept {
  for (const void* pointer : pointers)
    if (!pointer) return failed(VB_INVALID_ARGUMENT, "A pointer that is needed is null.");
  try {
    work();
    return VB_OK;
  } catch (const vb::Failure& failure) {
    return failed(failure.status, failure.what());
  } catch (const std::bad_alloc&) {
    return failed(VB_OUT_OF_MEMORY, "There is not enough memory.");
  } catch (const std::exception& error) {
    return failed(VB_INTERNAL, error.what());
  } catch (...) {
    return failed(VB_INTERNAL, "A library failed, and did not say why.");
  }
}

void copy_out(const std::string& result, char* text, size_t capacity, size_t* needed) {
  *needed = result.size() + 1;
  vb::require_room("text", text, capacity, *needed);
  std::memcpy(text, result.c_str(), *needed);
}

vb::Shapes of_images(const vb_shape* shapes, size_t count) {
  vb::require_room("shapes", shapes, count, count);
  vb::Shapes result;
  for (size_t index = 0; index < count; ++index) result.push_back({shapes[index], 0, nullptr});
  return result;
}

vb::Shapes of_media(const vb_media_shape* shapes, size_t count) {
  vb::require_room("shapes", shapes, count, count);
  return {shapes, shapes + count};
}

vb_batch* prepare(const vb_encoder& encoder, const vb_media* media, size_t count, const vb_prepare_options* options) {
  return new vb_batch{
      vb::prepare(encoder.bundle, media, count, options ? *options : vb_prepare_options{}, encoder.threads)};
}

vb_status encode(const vb_encoder* encoder, const vb_batch* batch, float* rows, size_t capacity,
                 const vb::OnDevice* device) {
  return guarded({encoder, batch}, [&] {
    if (batch->prepared.bundle != encoder->bundle)
      vb::fail(VB_INVALID_ARGUMENT, "The batch was prepared by another encoder.");
    vb::require_room("rows", rows, capacity, batch->prepared.values);
    vb::encode(batch->prepared, *encoder->backend, device ? nullptr : rows, device);
  });
}

}  // namespace

const char* vb_last_error(void) { return last_error; }

vb_status vb_open(const char* bundle, const vb_options* options, vb_encoder** encoder) {
  if (encoder) *encoder = nullptr;
  return guarded({bundle, encoder}, [&] {
    const vb_options given = options ? *options : vb_options{};
    if (given.device < 0 || given.threads < 0)
      vb::fail(VB_INVALID_ARGUMENT, "The device and the threads cannot be negative.");
    auto opened = std::make_unique<vb_encoder>();
    opened->bundle = std::make_shared<vb::Bundle>(bundle);
    opened->threads = given.threads ? size_t(given.threads) : vb::cores();
    const vb::BackendOptions wanted{given.backend ? given.backend : "auto", given.precision ? given.precision : "auto",
                                    given.device, opened->threads};
    opened->backend = vb::open_backend(*opened->bundle, wanted, opened->passed_over);
    if (const std::string& name = opened->bundle->manifest().text.tokenizer; !name.empty())
      opened->tokenizer = opened->bundle->checked(name).string();
    if (const auto& video = opened->bundle->manifest().text.video; video && !video->chat_template.empty())
      opened->video_template = opened->bundle->checked(video->chat_template).string();
    *encoder = opened.release();
  });
}

void vb_close(vb_encoder* encoder) { delete encoder; }

vb_status vb_get_info(const vb_encoder* encoder, vb_info* info) {
  return guarded({encoder, info}, [&] {
    const vb::Manifest& manifest = encoder->bundle->manifest();
    const vb::Layout& layout = manifest.text.layout;
    info->backend = encoder->backend->name.c_str();
    info->precision = encoder->backend->precision.c_str();
    info->passed_over = encoder->passed_over.c_str();
    info->tokenizer = encoder->tokenizer.c_str();
    info->marker = manifest.text.marker.c_str();
    info->place = layout.place.c_str();
    info->attention = layout.attention.c_str();
    info->placeholder_id = manifest.text.placeholder_id;
    info->hidden_size = size_t(manifest.hidden_size);
    info->deepstack = size_t(manifest.deepstack);
    info->position_axes = layout.position_axes();
    info->embedding_scale = manifest.text.embedding_scale;
    info->add_special_tokens = vb::needs_special_tokens(manifest.text, "");
    info->reads_instruction = manifest.longest_instruction > 0;
  });
}

vb_status vb_count_tokens(const vb_encoder* encoder, size_t width, size_t height, vb_shape* shape) {
  return guarded({encoder, shape}, [&] {
    *shape = vb::shape_of(vb::plan_image(encoder->bundle->manifest(), vb::checked_size(width, height), false));
  });
}

vb_status vb_prepare(const vb_encoder* encoder, const vb_image* images, size_t count, const vb_prepare_options* options,
                     vb_batch** batch) {
  if (batch) *batch = nullptr;
  return guarded({encoder, batch}, [&] {
    vb::require_room("images", images, count, count);
    std::vector<vb_media> media;
    for (size_t index = 0; index < count; ++index) media.push_back({false, images + index, 1, nullptr});
    *batch = prepare(*encoder, media.data(), count, options);
  });
}

void vb_batch_free(vb_batch* batch) { delete batch; }

vb_status vb_batch_shapes(const vb_batch* batch, const vb_shape** shapes, size_t* count, size_t* values) {
  return guarded({batch, shapes, count, values}, [&] {
    *shapes = batch->prepared.shapes.data();
    *count = batch->prepared.shapes.size();
    *values = batch->prepared.values;
  });
}

vb_status vb_batch_pixels(const vb_batch* batch, size_t index, const uint8_t** pixels, size_t* size) {
  return guarded({batch, pixels, size}, [&] {
    if (index >= batch->prepared.media.size()) vb::fail(VB_INVALID_ARGUMENT, "The batch has no image ", index, ".");
    *pixels = batch->prepared.media[index].tiles.get();
    *size = batch->prepared.media[index].size;
  });
}

vb_status vb_encode(const vb_encoder* encoder, const vb_batch* batch, float* rows, size_t capacity) {
  return encode(encoder, batch, rows, capacity, nullptr);
}

vb_status vb_encode_device(const vb_encoder* encoder, const vb_batch* batch, float* rows, size_t capacity,
                           void* stream) {
  const vb::OnDevice device{rows, stream};
  return encode(encoder, batch, rows, capacity, &device);
}

vb_status vb_placeholder_text(const vb_encoder* encoder, const vb_shape* shape, char* text, size_t capacity,
                              size_t* needed) {
  return guarded({encoder, shape, needed}, [&] {
    copy_out(vb::placeholder_text(encoder->bundle->manifest().text, {*shape, 0, nullptr}), text, capacity, needed);
  });
}

vb_status vb_expand_prompt(const vb_encoder* encoder, const char* prompt, const vb_shape* shapes, size_t count,
                           char* text, size_t capacity, size_t* needed) {
  return guarded({encoder, prompt, needed}, [&] {
    copy_out(vb::expand_prompt(encoder->bundle->manifest().text, prompt, of_images(shapes, count)), text, capacity,
             needed);
  });
}

vb_status vb_needs_special_tokens(const vb_encoder* encoder, const char* text, int32_t* needs) {
  return guarded({encoder, text, needs},
                 [&] { *needs = vb::needs_special_tokens(encoder->bundle->manifest().text, text); });
}

vb_status vb_stitch(const vb_encoder* encoder, const vb_stitch_arguments* arguments) {
  return guarded({encoder, arguments}, [&] {
    vb::stitch(encoder->bundle->manifest(), *arguments, of_images(arguments->shapes, arguments->count));
  });
}

vb_status vb_get_video_info(const vb_encoder* encoder, vb_video_info* info) {
  return guarded({encoder, info}, [&] {
    const vb::Manifest& manifest = encoder->bundle->manifest();
    vb::require_video(manifest);
    *info = {manifest.text.video->marker.c_str(), encoder->video_template.c_str(), manifest.text.video->placeholder_id,
             size_t(vb::kMostFrames), size_t(manifest.video->most_tokens)};
  });
}

vb_status vb_count_video_tokens(const vb_encoder* encoder, size_t width, size_t height, size_t frames,
                                vb_shape* shape) {
  return guarded({encoder, shape}, [&] {
    vb::require_video(encoder->bundle->manifest());
    vb::check_frame_count(frames);
    *shape = vb::shape_of(vb::plan_clip(encoder->bundle->manifest(), vb::checked_size(width, height), frames));
  });
}

vb_status vb_prepare_media(const vb_encoder* encoder, const vb_media* media, size_t count,
                           const vb_prepare_options* options, vb_batch** batch) {
  if (batch) *batch = nullptr;
  return guarded({encoder, batch}, [&] {
    vb::require_room("media", media, count, count);
    *batch = prepare(*encoder, media, count, options);
  });
}

vb_status vb_batch_media_shapes(const vb_batch* batch, const vb_media_shape** shapes, size_t* count, size_t* values) {
  return guarded({batch, shapes, count, values}, [&] {
    *shapes = batch->prepared.media_shapes.data();
    *count = batch->prepared.media_shapes.size();
    *values = batch->prepared.values;
  });
}

vb_status vb_placeholder_text_media(const vb_encoder* encoder, const vb_media_shape* shape, char* text, size_t capacity,
                                    size_t* needed) {
  return guarded({encoder, shape, needed}, [&] {
    copy_out(vb::placeholder_text(encoder->bundle->manifest().text, *shape), text, capacity, needed);
  });
}

vb_status vb_expand_prompt_media(const vb_encoder* encoder, const char* prompt, const vb_media_shape* shapes,
                                 size_t count, char* text, size_t capacity, size_t* needed) {
  return guarded({encoder, prompt, needed}, [&] {
    copy_out(vb::expand_prompt(encoder->bundle->manifest().text, prompt, of_media(shapes, count)), text, capacity,
             needed);
  });
}

vb_status vb_stitch_media(const vb_encoder* encoder, const vb_stitch_arguments* arguments,
                          const vb_media_shape* shapes) {
  return guarded({encoder, arguments},
                 [&] { vb::stitch(encoder->bundle->manifest(), *arguments, of_media(shapes, arguments->count)); });
}
