#include "preparing.hpp"

#include <cstring>

#include "error.hpp"
#include "media/decoding.hpp"
#include "media/tiling.hpp"
#include "media/timestamps.hpp"
#include "parallel.hpp"

namespace vb {
namespace {

// One image, or one frame of a video.
struct Job {
  size_t index, frame;
  Size size;  // what a frame's must be
};

template <class Work>
void naming(const vb_media& media, size_t index, const Work& work) {
  try {
    work();
  } catch (const Failure& failure) {
    fail(failure.status, "Cannot read ", media.is_video ? "video " : "image ", index, ": ", failure.what());
  }
}

void allocate(const Manifest& manifest, int64_t pictures, PreparedMedia& prepared) {
  prepared.size = pictures * prepared.plan.tiles * manifest.geometry->tile.area() * 3;
  prepared.tiles.reset(new uint8_t[prepared.size]);
}

Picture decode_frame(const vb_media& video, size_t frame) {
  try {
    return decode(video.images[frame]);
  } catch (const Failure& failure) {
    fail(failure.status, "in frame ", frame, ", ", failure.what());
  }
}

// One plan serves all of a video's frames. Returns the size that it was made for.
Size plan_video(const Manifest& manifest, const vb_media& video, PreparedMedia& prepared) {
  require_video(manifest);
  check_timestamps(video.timestamps, video.count);
  require_room("its list of frames", video.images, video.count, video.count);
  const Size size = decode_frame(video, 0).size;
  prepared.plan = plan_clip(manifest, size, video.count);
  prepared.timestamps.assign(video.timestamps, video.timestamps + video.count);
  allocate(manifest, prepared.plan.clip->items * manifest.geometry->frames_in_item(), prepared);
  return size;
}

void tile_frame(const Manifest& manifest, const vb_media& video, const Job& job, PreparedMedia& prepared,
                size_t threads) {
  const Picture picture = decode_frame(video, job.frame);
  if (!(picture.size == job.size))
    fail(VB_BAD_IMAGE, "frame ", job.frame, " has another size than its first. Resize it.");
  const size_t bytes = prepared.plan.tiles * manifest.geometry->tile.area() * 3;
  uint8_t* const tiles = prepared.tiles.get() + job.frame * bytes;
  make_tiles(picture, prepared.plan, *manifest.video->geometry, tiles, threads);
  if (job.frame + 1 < video.count) return;
  // If the last item has too few frames, the last frame is repeated.
  for (uint8_t* copy = tiles + bytes; copy < prepared.tiles.get() + prepared.size; copy += bytes)
    std::memcpy(copy, tiles, bytes);
}

void tile_image(const Manifest& manifest, const vb_image& image, bool among_others, PreparedMedia& prepared,
                size_t threads) {
  const Picture picture = decode(image);
  prepared.plan = plan_image(manifest, picture.size, among_others);
  allocate(manifest, 1, prepared);
  make_tiles(picture, prepared.plan, *manifest.geometry, prepared.tiles.get(), threads);
}

}  // namespace

vb_shape shape_of(const PreprocessingPlan& plan) {
  return {size_t(plan.tokens), size_t(plan.grid.rows), size_t(plan.grid.columns), size_t(plan.tile_tokens)};
}

PreparedBatch prepare(std::shared_ptr<const Bundle> bundle, const vb_media* media, size_t count,
                      const vb_prepare_options& options, size_t threads) {
  const Manifest& manifest = bundle->manifest();
  PreparedBatch prepared{bundle, std::vector<PreparedMedia>(count), {}, {}, {}};
  std::vector<Job> jobs;
  size_t images = 0;
  for (size_t index = 0; index < count; ++index) {
    const vb_media& given = media[index];
    naming(given, index, [&] {
      if (!given.is_video && (!given.images || given.count != 1 || given.timestamps))
        fail(VB_INVALID_ARGUMENT, "it must be one image with no timestamps, or have is_video set.");
      const Size size = given.is_video ? plan_video(manifest, given, prepared.media[index]) : Size{};
      for (size_t frame = 0; frame < given.count; ++frame) jobs.push_back({index, frame, size});
    });
    images += !given.is_video;
  }
  if (const size_t longest = manifest.longest_instruction) {
    const size_t length = options.instruction ? options.instruction_length : 0;
    if (!length || length > longest)
      fail(VB_INVALID_ARGUMENT, "This model's embeddings depend on the question. Pass 1 to ", longest,
           " of its ids as the instruction.");
    prepared.tables.push_back({"instruction", {int64_t(length)}, {options.instruction, options.instruction + length}});
  }
  // An image beside only videos is tiled as one that is alone.
  const bool among_others = options.together && images > 1;
  parallel_for(jobs.size(), threads, [&](size_t number) {
    const Job& job = jobs[number];
    const vb_media& given = media[job.index];
    const size_t own_threads = std::clamp<size_t>(threads / jobs.size(), 1, 8);
    naming(given, job.index, [&] {
      if (given.is_video)
        tile_frame(manifest, given, job, prepared.media[job.index], own_threads);
      else
        tile_image(manifest, *given.images, among_others, prepared.media[job.index], own_threads);
    });
  });
  for (const PreparedMedia& one : prepared.media) {
    prepared.shapes.push_back(shape_of(one.plan));
    prepared.media_shapes.push_back(
        {shape_of(one.plan), one.timestamps.size(), one.timestamps.empty() ? nullptr : one.timestamps.data()});
    prepared.values += one.plan.tokens * (1 + manifest.deepstack) * manifest.hidden_size;
  }
  return prepared;
}

}  // namespace vb
