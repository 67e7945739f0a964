// The rule that Qwen-VL calls smart resize, and that GLM-4V, PaddleOCR-VL and others share.
#pragma once

#include "geometry/pairs.hpp"

namespace vb {

// Round each edge to whole merged patches, within bounds on the number of pixels.
class Area : public PairingRule {
 public:
  explicit Area(Record& settings)
      : PairingRule(settings),
        least_(settings["least"].positive(kLargestInt32)),
        most_(settings["most"].positive(kLargestCeiling)),
        ratio_limit_(settings["ratio_limit"].positive()) {
    if (const auto window = settings.nullable("window")) window_ = window->positive(kLargestCount);
    if (const auto merge = settings.optional("merge")) merge->positive(kLargestCount);  // only Python uses it
    whole_clip_ = settings.flag("whole_clip", false);
    if (const auto cap = settings.nullable("cap")) cap_ = cap->positive(kLargestCeiling);
    if (const auto enlarge = settings.nullable("enlarge")) enlarge_ = enlarge->one_of({"truncated", "rounded"});
    lined_ = settings.flag("lined", false);
    require_square_tile();
  }

  void accept_output(int64_t embeddings_per_item) override {
    if (lined_ && (embeddings_per_item != kDynamic || frames_ > 1))
      invalid("geometry.lined needs an embedding for each merged patch, and no pairs of frames");
  }

  bool is_lined() const override { return lined_; }
  int64_t newline_embeddings() const override { return lined_ ? 3 : 0; }

  PreprocessingPlan plan(Size image) const override { return bounded(image, most_, 1); }

  PreprocessingPlan plan_frame(Size frame, int64_t frames) const override {
    const int64_t floor = int64_t(double(least_) * 1.05);
    if (!whole_clip_)
      return bounded(frame, cap_ ? std::max(std::min(most_, cap_ * frames_ / frames), floor) : most_, 1);
    frames = std::max(frames, frames_);
    const int64_t most = cap_ ? std::max(std::min(cap_, most_ / frames), floor) * frames : most_;
    return bounded(frame, most, ceiling(frames, frames_) * frames_);
  }

  std::vector<Tensor> graph_inputs() const override {
    std::vector<Tensor> inputs = PairingRule::graph_inputs();
    if (!window_) return inputs;
    inputs.push_back({"members", "int32", {"windows", window_ * window_}});
    inputs.push_back({"slots", "int32", {"tokens"}});
    return inputs;
  }

  // With window attention, `members` lists each window's merged patches, with -1 beyond the picture's edge, and `slots`
  // has each merged patch's index in the flattened `members`.
  std::vector<Table> tables(Cut grid) const override {
    std::vector<Table> tables = NativeRule::tables(grid);
    if (!window_) return tables;
    const int64_t count = grid.rows * grid.columns, side = window_, across = ceiling(grid.columns, side);
    const int64_t windows = ceiling(grid.rows, side) * across;
    Table members{"members", {windows, side * side}, std::vector<int32_t>(windows * side * side, -1)};
    Table slots{"slots", {count}, {}};
    for (int64_t patch = 0; patch < count; ++patch) {
      const int64_t row = patch / grid.columns, column = patch % grid.columns;
      const int64_t slot = (row / side * across + column / side) * side * side + row % side * side + column % side;
      members.values[slot] = int32_t(patch);
      slots.values.push_back(int32_t(slot));
    }
    tables.push_back(std::move(members));
    tables.push_back(std::move(slots));
    return tables;
  }

 private:
  Size enlarged(Size image) const {
    const int64_t side = tile.width;
    if (enlarge_ == "rounded") {
      if (image.height < side) image = {int64_t(std::nearbyint(ratio(image.width * side, image.height))), side};
      if (image.width < side) image = {side, int64_t(std::nearbyint(ratio(image.height * side, image.width)))};
    } else if ((!enlarge_.empty() || whole_clip_) && shorter(image) < side) {
      const double scale = ratio(side, shorter(image));
      image = {int64_t(image.width * scale), int64_t(image.height * scale)};
    }
    return image;
  }

  // The bounds hold for this many pictures together.
  PreprocessingPlan bounded(Size given, int64_t most, int64_t pictures) const {
    const Size image = enlarged(given);
    if (ratio(longer(image), shorter(image)) > ratio_limit_)
      too_thin(given, "which takes proportions of up to " + std::to_string(ratio_limit_) + " to 1");
    const int64_t side = tile.width;
    auto both = [&](auto patches) { return Size{int64_t(patches(image.width)), int64_t(patches(image.height))}; };
    Size grid = both([&](int64_t edge) { return std::nearbyint(ratio(edge, side)); });
    if (pictures * grid.area() * side * side > most) {
      const double excess = std::sqrt(ratio(pictures * image.area(), most));
      grid = both([&](int64_t edge) { return std::max(std::floor(edge / excess / side), 1.0); });
    } else if (pictures * grid.area() * side * side < least_) {
      const double lack = std::sqrt(ratio(least_, pictures * image.area()));
      grid = both([&](int64_t edge) { return std::ceil(edge * lack / side); });
    }
    return stretched_to(grid.width, grid.height);
  }

  int64_t least_, most_, ratio_limit_;
  int64_t window_ = 0;       // the edge of an attention window in merged patches, or 0 if there are no windows
  bool whole_clip_ = false;  // whether `least_` and `most_` bound all of a video's frames together
  int64_t cap_ = 0;          // a further bound on a video's pixels, or 0 if there is none
  std::string enlarge_;      // how an image with an edge shorter than a merged patch is enlarged, or empty
  bool lined_ = false;
};

}  // namespace vb
