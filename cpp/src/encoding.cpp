#include "encoding.hpp"

#include <cstring>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "error.hpp"
#include "postprocess.hpp"

namespace vb {
namespace {

// A tile, or a whole picture or pair of frames as merged patches.
struct Item {
  std::string_view pixels;
  int64_t tokens;
  size_t offset;  // of its embeddings, among those of all items
};
// Rows and columns of merged patches and the number of frames that have them, or zeros for a tile.
using Grid = std::tuple<int64_t, int64_t, int64_t>;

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

// One for each tile, picture or view, in all of a video's frames.
std::vector<Cut> items_of(const PreprocessingPlan& plan) {
  if (!plan.clip) return plan.native ? plan.cuts : std::vector<Cut>(plan.tiles);
  std::vector<Cut> cuts;
  for (int64_t item = 0; item < plan.clip->items; ++item) cuts.insert(cuts.end(), plan.cuts.begin(), plan.cuts.end());
  return cuts;
}

// Runs items of one shape through the tower. Equal items are run once, and their embeddings copied. `device`, if any,
// has the layout of `embeddings`.
void run_group(const PreparedBatch& prepared, const Backend& backend, Grid grid, const std::vector<Item>& items,
               float* embeddings, const OnDevice* device) {
  const Manifest& manifest = prepared.bundle->manifest();
  Shape shape{manifest.geometry->tile.height, manifest.geometry->tile.width, 3};
  std::vector<Table> tables = prepared.tables;
  if (const auto [rows, columns, frames] = grid; frames) {
    shape.insert(shape.begin(), frames * rows * columns);
    for (Table& table : manifest.geometry->tables({rows, columns})) tables.push_back(std::move(table));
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

void encode(const PreparedBatch& prepared, const Backend& backend, float* embeddings, const OnDevice* device) {
  const Manifest& manifest = prepared.bundle->manifest();
  const size_t tile_bytes = manifest.geometry->tile.area() * 3;
  std::map<Grid, std::vector<Item>> groups;
  std::vector<size_t> starts;
  size_t values = 0;
  bool in_place = true;
  for (const PreparedMedia& media : prepared.media) {
    const PreprocessingPlan& plan = media.plan;
    starts.push_back(values);
    in_place &= !needs_postprocess(manifest, plan);
    const char* pixels = reinterpret_cast<const char*>(media.tiles.get());
    const int64_t frames = plan.clip ? manifest.geometry->frames_in_item() : 1;
    for (const Cut& cut : items_of(plan)) {
      // A pair of frames has twice the pixels of one picture, and as many embeddings.
      const int64_t tiles = cut.rows * cut.columns;
      const int64_t places = manifest.geometry->embeddings(cut) + manifest.geometry->newline_embeddings();
      const int64_t count =
          (manifest.embeddings_per_item ? manifest.embeddings_per_item : places) * (1 + manifest.deepstack);
      groups[plan.native ? Grid{cut.rows, cut.columns, frames} : Grid{}].push_back(
          {{pixels, frames * tiles * tile_bytes}, count, values});
      pixels += frames * tiles * tile_bytes;
      values += count * manifest.hidden_size;
    }
  }
  if (device) backend.upload(nullptr, 0, *device);  // fails early if this backend cannot write to a GPU
  // Unless they need postprocessing, the items' embeddings are already in the caller's order, and are written in place.
  std::vector<float> raw(!in_place || !embeddings ? values : 0);
  for (const auto& [grid, items] : groups)
    run_group(prepared, backend, grid, items, raw.empty() ? embeddings : raw.data(), in_place ? device : nullptr);
  if (in_place) return;
  std::vector<float> finished(embeddings ? 0 : prepared.values);
  float* target = embeddings ? embeddings : finished.data();
  for (size_t index = 0; index < starts.size(); ++index)
    target = postprocess(manifest, prepared.media[index].plan, &raw[starts[index]], target);
  if (device) backend.upload(finished.data(), finished.size(), *device);
}

}  // namespace vb
