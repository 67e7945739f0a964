// What all rules share: their base classes, and the checks on the plans that they make.
#include "geometry/plan.hpp"

#include "bundle/manifest.hpp"
#include "error.hpp"

namespace vb {
namespace {

// As in geometry/bounds.py, which explains them.
constexpr int64_t kLongestEdge = 4'000'000, kMostPixels = 400'000'000, kFreePixels = 64'000'000, kGrowth = 4;
constexpr int64_t kMostTiledPixels = int64_t{1} << 31;

Filter parse_filter(const Json& value) {
  const std::string name = value.one_of({"bicubic", "bilinear", "lanczos"});
  return name == "bicubic" ? Filter::bicubic : name == "bilinear" ? Filter::bilinear : Filter::lanczos;
}

template <class... Parts>
[[noreturn]] void too_long(Size image, const Parts&... cause) {
  fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image is too long for this model: ", cause...,
       ". Crop it.");
}

// Resizing goes horizontally first, so a very narrow image grows wide while it is still tall.
void check_sizes(const PreprocessingPlan& plan, Size image) {
  auto check = [&](Size size, int64_t limit) {
    if (const double pixels = double(size.width) * double(size.height); pixels > double(limit))
      too_long(image, "preparing it would take ", int64_t(pixels / 1e6), " megapixels, and the limit is ",
               limit / 1'000'000);
  };
  Size size = image;
  for (const auto& step : plan.steps) {
    if (const auto* resize = std::get_if<Resize>(&step)) {
      const Size result{resize->x.kept, resize->y.kept};
      check(result, kMostPixels);
      const int64_t ends = std::max(size.area(), result.area());
      check({result.width, size.height}, std::clamp(kGrowth * ends, kFreePixels, kMostPixels));
      size = result;
    }
    if (const auto* pad = std::get_if<Pad>(&step)) check(size = pad->size, kMostPixels);
    if (const auto* restart = std::get_if<Restart>(&step)) size = restart->size;
  }
}

// Checks the plan that `make` gives, and counts its tiles and tokens.
template <class Make>
PreprocessingPlan completed(const Manifest& manifest, Size image, const Make& make) {
  const int64_t per_item = manifest.embeddings_per_item;
  if (longer(image) > kLongestEdge) too_long(image, "an edge may have up to 4,000,000 pixels");
  PreprocessingPlan plan = make();
  check_sizes(plan, image);
  for (const auto& step : plan.steps) {
    if (const Cut* cut = std::get_if<Cut>(&step)) {
      if (cut->rows < 1 || cut->columns < 1) fail(VB_BAD_BUNDLE, "The bundle is damaged: its geometry makes no tiles.");
      plan.cuts.insert(plan.cuts.end(), size_t(cut->down * cut->across), Cut{cut->rows, cut->columns});
      plan.tiles += cut->down * cut->across * cut->rows * cut->columns;
    }
  }
  if (plan.tiles > kMostTiledPixels / manifest.geometry->tile.area())
    fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image makes ", plan.tiles,
         " tiles, which is too many.");
  int64_t places = 0;
  for (const Cut& cut : plan.cuts) places += manifest.geometry->embeddings(cut);
  if (plan.unpadding)
    plan.tokens = per_item - 1 + plan.unpadding->rows * (plan.unpadding->columns + 1);
  else if (manifest.geometry->is_lined())
    plan.tokens = plan.grid.rows * (plan.grid.columns + 1) + 2;
  else if (per_item == kDynamic)
    plan.tokens = places + manifest.geometry->newline_embeddings();
  else
    plan.tokens = per_item * (plan.native ? int64_t(plan.cuts.size()) : plan.tiles);
  if (manifest.geometry->has_views() && plan.grid.rows) plan.tile_tokens = plan.cuts[0].rows * plan.cuts[0].columns;
  return plan;
}

}  // namespace

PreprocessingPlan plan_image(const Manifest& manifest, Size image, bool among_others) {
  const Rule& rule = among_others ? manifest.geometry->among_others() : *manifest.geometry;
  return completed(manifest, image, [&] { return rule.plan(image); });
}

PreprocessingPlan plan_clip(const Manifest& manifest, Size frame, int64_t frames) {
  const VideoSettings& video = *manifest.video;
  PreprocessingPlan plan = completed(manifest, frame, [&] { return video.geometry->plan_frame(frame, frames); });
  const int64_t newlines = manifest.geometry->newline_embeddings();
  const Clip& clip =
      plan.clip.emplace(Clip{ceiling(frames, manifest.geometry->frames_in_item()), plan.tokens - newlines});
  plan.tokens = clip.items * (video.pooled_side ? video.pooled_side * video.pooled_side : clip.places) + newlines;
  if (video.most_tokens && plan.tokens > video.most_tokens)
    fail(VB_BAD_IMAGE, frames, " frames of ", frame.width, " x ", frame.height, " have ", plan.tokens,
         " tokens in this model, and a clip may have ", video.most_tokens, ". Make them smaller, or take fewer.");
  return plan;
}

void too_thin(Size image, const std::string& cause) {
  fail(VB_BAD_IMAGE, "A ", image.width, " x ", image.height, " image is too thin for this model, ", cause,
       ". Pad or crop it.");
}

Rule::Rule(Record& settings) : tile(settings["tile"].size()), filter(parse_filter(settings["filter"])) {}

void Rule::require_square_tile() const {
  if (tile.width != tile.height) invalid("geometry.tile must be square under this rule");
}

void Rule::require_fixed_output(int64_t embeddings_per_item) {
  if (embeddings_per_item == kDynamic) invalid("the output must have a fixed number of embeddings under this rule");
}

std::vector<Tensor> TiledRule::graph_inputs() const {
  return {{"pixels", "uint8", {"batch", tile.height, tile.width, 3}}};
}

std::vector<Tensor> NativeRule::graph_inputs() const {
  return {{"pixels", "uint8", {"batch", "tokens", tile.height, tile.width, 3}}, {"cells", "int32", {"tokens", 2}}};
}

std::vector<Table> NativeRule::tables(Cut grid) const {
  const int64_t count = grid.rows * grid.columns;
  std::vector<Table> tables{{"cells", {count, 2}, {}}};
  for (int64_t patch = 0; patch < count; ++patch)
    tables[0].values.insert(tables[0].values.end(), {int32_t(patch / grid.columns), int32_t(patch % grid.columns)});
  return tables;
}

PreprocessingPlan NativeRule::stretched_to(int64_t columns, int64_t rows) const {
  return {{stretch({columns * tile.width, rows * tile.height}), Cut{rows, columns}}, {rows, columns}, true};
}

}  // namespace vb
