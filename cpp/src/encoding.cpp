#include "encoding.hpp"

#include <cstring>
#include <string_view>
#include <unordered_map>

#include "error.hpp"
#include "media/decoding.hpp"
#include "media/tiling.hpp"
#include "parallel.hpp"
#include "postprocess.hpp"

namespace vb {
namespace {

// A tile, or a whole picture as merged patches.
struct Item {
  std::string_view pixels;
  int64_t tokens;
  size_t offset;  // of its embeddings, among those of all items
};
// Rows and columns of merged patches, or zeros for a tile.
using Grid = std::pair<int64_t, int64_t>;

void require_finite(const float* embeddings, size_t values, const std::string& precision) {
  uint32_t bad = 0;
  for (size_t index = 0; index < values; ++index) {
    uint32_t bits;
    std::memcpy(&bits, embeddings + index, 4);
    bad |= (bits & 0x7f800000) == 0x7f800000;
  }
  if (bad)
    fail(VB_NOT_FINITE, "The ", precision,
         " tower gave NaN or infinity for this input. Use precision bf16 or fp32 for it.");
}

// Runs items of one shape through the tower. Equal items are run once, and their embeddings copied. `device`, if any,
// has the layout of `embeddings`.
void run_group(const PreparedImages& prepared, const Backend& backend, Grid grid, const std::vector<Item>& items,
               float* embeddings, const OnDevice* device) {
  const Manifest& manifest = prepared.bundle->manifest();
  Shape shape{manifest.geometry->tile.height, manifest.geometry->tile.width, 3};
  std::vector<Table> tables = prepared.tables;
  if (grid.first) {
    shape.insert(shape.begin(), grid.first * grid.second);
    for (Table& table : manifest.geometry->tables({grid.first, grid.second})) tables.push_back(std::move(table));
  }
  const size_t limit = backend.max_batch(shape), values = items[0].tokens * manifest.hidden_size;
  if (!limit)
    fail(VB_UNAVAILABLE, "The engine cannot take an image of ", shape[0], " tokens. Build it again with --max-tokens ",
         shape[0], ".");
  shape.insert(shape.begin(), 0);

  std::vector<Item> different;
  std::vector<std::pair<size_t, size_t>> repeats;
  std::unordered_map<std::string_view, size_t> seen;
  for (const Item& item : items) {
    const auto [first, fresh] = items.size() > 1 ? seen.emplace(item.pixels, item.offset) : std::pair(seen.end(), true);
    fresh ? different.push_back(item) : repeats.push_back({item.offset, first->second});
  }
  // Use the fewest batches and make them about equal, since a small last batch costs nearly as much as a full one.
  const size_t count = different.size(), batches = (count + limit - 1) / limit;
  std::vector<uint8_t> gathered;
  std::vector<float> scattered;
  for (size_t batch = 0; batch < batches; ++batch) {
    const Item *begin = different.data() + count * batch / batches,
               *end = different.data() + count * (batch + 1) / batches;
    bool pixels_adjoin = true, embeddings_adjoin = true;
    for (const Item* item = begin; item + 1 < end; ++item) {
      pixels_adjoin &= item->pixels.data() + item->pixels.size() == item[1].pixels.data();
      embeddings_adjoin &= item->offset + values == item[1].offset;
    }
    gathered.clear();
    for (const Item* item = begin; !pixels_adjoin && item < end; ++item)
      gathered.insert(gathered.end(), item->pixels.begin(), item->pixels.end());
    shape[0] = end - begin;
    scattered.resize(embeddings_adjoin ? 0 : shape[0] * values);
    float* target = embeddings_adjoin ? embeddings + begin->offset : scattered.data();
    const OnDevice place{device ? device->embeddings + begin->offset : nullptr, device ? device->stream : nullptr};
    const auto* pixels = pixels_adjoin ? reinterpret_cast<const uint8_t*>(begin->pixels.data()) : gathered.data();
    backend.run({pixels,
                 shape,
                 tables,
                 target,
                 {shape[0], begin->tokens, manifest.hidden_size},
                 device && embeddings_adjoin ? &place : nullptr});
    require_finite(target, shape[0] * values, backend.precision);
    for (const Item* item = begin; !embeddings_adjoin && item < end; ++item) {
      std::memcpy(embeddings + item->offset, target + (item - begin) * values, values * sizeof(float));
      if (device)
        backend.upload(embeddings + item->offset, values, {device->embeddings + item->offset, device->stream});
    }
  }
  for (const auto& [offset, source] : repeats) {
    std::memcpy(embeddings + offset, embeddings + source, values * sizeof(float));
    if (device) backend.upload(embeddings + offset, values, {device->embeddings + offset, device->stream});
  }
}

}  // namespace

vb_shape shape_of(const PreprocessingPlan& plan) {
  return {size_t(plan.tokens), size_t(plan.grid.rows), size_t(plan.grid.columns)};
}

PreparedImages prepare(std::shared_ptr<const Bundle> bundle, const vb_image* images, size_t count,
                       const vb_prepare_options& options, size_t threads) {
  const Manifest& manifest = bundle->manifest();
  PreparedImages prepared{bundle, std::vector<PreparedImage>(count), {}, {}};
  if (const size_t longest = manifest.longest_instruction) {
    const size_t length = options.instruction ? options.instruction_length : 0;
    if (!length || length > longest)
      fail(VB_INVALID_ARGUMENT, "This model's embeddings depend on the question. Pass 1 to ", longest,
           " of its ids as the instruction.");
    prepared.tables.push_back({"instruction", {int64_t(length)}, {options.instruction, options.instruction + length}});
  }
  parallel_for(count, threads, [&](size_t index) {
    try {
      const Picture picture = decode(images[index]);
      PreparedImage& image = prepared.images[index];
      image.plan = plan_image(manifest, picture.size, options.together && count > 1);
      image.size = image.plan.tiles * manifest.geometry->tile.area() * 3;
      image.tiles.reset(new uint8_t[image.size]);
      make_tiles(picture, image.plan, *manifest.geometry, image.tiles.get(), std::clamp<size_t>(threads / count, 1, 8));
    } catch (const Failure& failure) {
      fail(failure.status, "Cannot read image ", index, ": ", failure.what());
    }
  });
  for (const PreparedImage& image : prepared.images) {
    prepared.shapes.push_back(shape_of(image.plan));
    prepared.values += image.plan.tokens * (1 + manifest.deepstack) * manifest.hidden_size;
  }
  return prepared;
}

void encode(const PreparedImages& prepared, const Backend& backend, float* embeddings, const OnDevice* device) {
  const Manifest& manifest = prepared.bundle->manifest();
  const size_t tile_bytes = manifest.geometry->tile.area() * 3;
  std::map<Grid, std::vector<Item>> groups;
  std::vector<size_t> starts;
  size_t values = 0;
  bool needs_postprocess = false;
  for (const PreparedImage& image : prepared.images) {
    starts.push_back(values);
    needs_postprocess |= image.plan.unpadding.has_value();
    const char* pixels = reinterpret_cast<const char*>(image.tiles.get());
    for (const Cut& cut : image.plan.native ? image.plan.cuts : std::vector<Cut>(image.plan.tiles)) {
      const int64_t tiles = cut.rows * cut.columns, count = manifest.embeddings_per_item
                                                                ? manifest.embeddings_per_item
                                                                : tiles * (1 + manifest.deepstack);
      groups[image.plan.native ? Grid{cut.rows, cut.columns} : Grid{}].push_back(
          {{pixels, tiles * tile_bytes}, count, values});
      pixels += tiles * tile_bytes;
      values += count * manifest.hidden_size;
    }
  }
  if (device) backend.upload(nullptr, 0, *device);  // fails early if this backend cannot write to a GPU
  // Unless they need postprocessing, the items' embeddings are already in the caller's order, and are written in place.
  std::vector<float> raw(needs_postprocess || !embeddings ? values : 0);
  for (const auto& [grid, items] : groups)
    run_group(prepared, backend, grid, items, raw.empty() ? embeddings : raw.data(),
              needs_postprocess ? nullptr : device);
  if (!needs_postprocess) return;
  std::vector<float> finished(embeddings ? 0 : prepared.values);
  float* target = embeddings ? embeddings : finished.data();
  for (size_t index = 0; index < starts.size(); ++index)
    target = postprocess(prepared.images[index].plan, &raw[starts[index]], manifest.hidden_size, target);
  if (device) backend.upload(finished.data(), finished.size(), *device);
}

}  // namespace vb
