#include "encoding.hpp"

#include <cstring>
#include <string_view>
#include <unordered_map>

#include "arranging.hpp"
#include "decoding.hpp"
#include "error.hpp"
#include "parallel.hpp"
#include "tiling.hpp"

namespace vb {
namespace {

// A tile, or a whole picture as cells.
struct Item {
  std::string_view pixels;
  int64_t rows;
  size_t offset;  // of its rows, among those of all items
};
using Grid = std::pair<int64_t, int64_t>;

void require_finite(const float* rows, size_t values, const std::string& precision) {
  uint32_t bad = 0;
  for (size_t index = 0; index < values; ++index) {
    uint32_t bits;
    std::memcpy(&bits, rows + index, 4);
    bad |= (bits & 0x7f800000) == 0x7f800000;
  }
  if (bad)
    fail(VB_NOT_FINITE, "The ", precision,
         " tower gave NaN or infinity for this input. Use precision bf16 or fp32 for it.");
}

// Runs items of one shape, and no two equal ones. `device`, if any, has the layout of `rows`.
void run_group(const Batch& batch, const Backend& backend, Grid grid, const std::vector<Item>& items, float* rows,
               const OnDevice* device) {
  const Manifest& manifest = batch.bundle->manifest();
  Shape shape{manifest.geometry.tile.height, manifest.geometry.tile.width, 3};
  std::vector<Table> tables = batch.tables;
  if (grid.first) {
    shape.insert(shape.begin(), grid.first * grid.second);
    for (Table& table : grid_tables(manifest.geometry, {grid.first, grid.second})) tables.push_back(std::move(table));
  }
  const size_t limit = backend.max_batch(shape), values = items[0].rows * manifest.hidden_size;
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
  // The fewest passes, all about as large, since a short remainder wastes a whole one.
  const size_t count = different.size(), passes = (count + limit - 1) / limit;
  std::vector<uint8_t> gathered;
  std::vector<float> scattered;
  for (size_t pass = 0; pass < passes; ++pass) {
    const Item *begin = different.data() + count * pass / passes, *end = different.data() + count * (pass + 1) / passes;
    bool pixels_adjoin = true, rows_adjoin = true;
    for (const Item* item = begin; item + 1 < end; ++item) {
      pixels_adjoin &= item->pixels.data() + item->pixels.size() == item[1].pixels.data();
      rows_adjoin &= item->offset + values == item[1].offset;
    }
    gathered.clear();
    for (const Item* item = begin; !pixels_adjoin && item < end; ++item)
      gathered.insert(gathered.end(), item->pixels.begin(), item->pixels.end());
    shape[0] = end - begin;
    scattered.resize(rows_adjoin ? 0 : shape[0] * values);
    float* target = rows_adjoin ? rows + begin->offset : scattered.data();
    const OnDevice place{device ? device->rows + begin->offset : nullptr, device ? device->stream : nullptr};
    const auto* pixels = pixels_adjoin ? reinterpret_cast<const uint8_t*>(begin->pixels.data()) : gathered.data();
    backend.run({pixels,
                 shape,
                 tables,
                 target,
                 {shape[0], begin->rows, manifest.hidden_size},
                 device && rows_adjoin ? &place : nullptr});
    require_finite(target, shape[0] * values, backend.precision);
    for (const Item* item = begin; !rows_adjoin && item < end; ++item) {
      std::memcpy(rows + item->offset, target + (item - begin) * values, values * sizeof(float));
      if (device) backend.upload(rows + item->offset, values, {device->rows + item->offset, device->stream});
    }
  }
  for (const auto& [offset, source] : repeats) {
    std::memcpy(rows + offset, rows + source, values * sizeof(float));
    if (device) backend.upload(rows + offset, values, {device->rows + offset, device->stream});
  }
}

}  // namespace

vb_shape shape_of(const Plan& plan) { return {size_t(plan.tokens), size_t(plan.grid.rows), size_t(plan.grid.columns)}; }

Batch prepare(std::shared_ptr<const Bundle> bundle, const vb_image* images, size_t count,
              const vb_prepare_options& options, size_t threads) {
  const Manifest& manifest = bundle->manifest();
  Batch batch{bundle, std::vector<Prepared>(count), {}, {}};
  if (const size_t longest = manifest.longest_instruction) {
    const size_t length = options.instruction ? options.instruction_length : 0;
    if (!length || length > longest)
      fail(VB_INVALID_ARGUMENT, "This model's rows depend on the question. Pass 1 to ", longest,
           " of its ids as the instruction.");
    batch.tables.push_back({"instruction", {int64_t(length)}, {options.instruction, options.instruction + length}});
  }
  parallel_for(count, threads, [&](size_t index) {
    try {
      const Picture picture = decode(images[index]);
      Prepared& image = batch.images[index];
      image.plan = plan_image(manifest, picture.size, options.together && count > 1);
      image.size = image.plan.tiles * manifest.geometry.tile.area() * 3;
      image.tiles.reset(new uint8_t[image.size]);
      make_tiles(picture, image.plan, manifest.geometry, image.tiles.get(), std::clamp<size_t>(threads / count, 1, 8));
    } catch (const Failure& failure) {
      fail(failure.status, "Cannot read image ", index, ": ", failure.what());
    }
  });
  for (const Prepared& image : batch.images) {
    batch.shapes.push_back(shape_of(image.plan));
    batch.values += image.plan.tokens * (1 + manifest.deepstack) * manifest.hidden_size;
  }
  return batch;
}

void encode(const Batch& batch, const Backend& backend, float* rows, const OnDevice* device) {
  const Manifest& manifest = batch.bundle->manifest();
  const size_t tile_bytes = manifest.geometry.tile.area() * 3;
  std::map<Grid, std::vector<Item>> groups;
  std::vector<size_t> starts;
  size_t values = 0;
  bool rearranged = false;
  for (const Prepared& image : batch.images) {
    starts.push_back(values);
    rearranged |= image.plan.unpadding.has_value();
    const char* pixels = reinterpret_cast<const char*>(image.tiles.get());
    for (const Cut& cut : image.plan.native ? image.plan.cuts : std::vector<Cut>(image.plan.tiles)) {
      const int64_t tiles = cut.rows * cut.columns,
                    count = manifest.rows_per_item ? manifest.rows_per_item : tiles * (1 + manifest.deepstack);
      groups[image.plan.native ? Grid{cut.rows, cut.columns} : Grid{}].push_back(
          {{pixels, tiles * tile_bytes}, count, values});
      pixels += tiles * tile_bytes;
      values += count * manifest.hidden_size;
    }
  }
  if (device) backend.upload(nullptr, 0, *device);  // so that a backend that cannot is known before the work is done
  // Unless they must be rearranged, the items' rows are already in the caller's order, and are written in place.
  std::vector<float> raw(rearranged || !rows ? values : 0);
  for (const auto& [grid, items] : groups)
    run_group(batch, backend, grid, items, raw.empty() ? rows : raw.data(), rearranged ? nullptr : device);
  if (!rearranged) return;
  std::vector<float> arranged(rows ? 0 : batch.values);
  float* target = rows ? rows : arranged.data();
  for (size_t index = 0; index < starts.size(); ++index)
    target = arrange(batch.images[index].plan, &raw[starts[index]], manifest.hidden_size, target);
  if (device) backend.upload(arranged.data(), arranged.size(), *device);
}

}  // namespace vb
