// The rule of GLM-5 and Kimi K2.5.
#pragma once

#include "geometry/pairs.hpp"

namespace vb {

// Keep the proportions, and pad with black on the right and below to whole merged patches.
class Padded : public PairingRule {
 public:
  explicit Padded(Record& settings) : PairingRule(settings), most_(settings["most"].positive(kLargestCeiling)) {
    if (const auto least = settings.nullable("least")) least_ = least->positive(kLargestInt32);
    if (const auto edge = settings.nullable("longest_edge")) longest_edge_ = edge->positive();
    if (const auto merge = settings.optional("merge")) merge_ = merge->positive(kLargestCount);
    whole_clip_ = settings.flag("whole_clip", false);
    require_square_tile();
    if (tile.width % merge_) invalid("geometry.merge must divide the tile");
    if (longest_edge_ && (least_ || whole_clip_)) invalid("geometry.longest_edge cannot go with least or whole_clip");
  }

  PreprocessingPlan plan(Size image) const override {
    if (!longest_edge_) return fitted(image, 1);
    const int64_t patch = tile.width / merge_;
    const int64_t patches = std::max<int64_t>(image.width / patch, 1) * std::max<int64_t>(image.height / patch, 1);
    const Size size = scaled(image, std::min({1.0, std::sqrt(ratio(most_ / (patch * patch), patches)),
                                              ratio(longest_edge_, longer(image))}));
    return padded(size, canvas_of(size));
  }

  PreprocessingPlan plan_frame(Size frame, int64_t frames) const override {
    return whole_clip_ ? fitted(frame, ratio(frames, frames_)) : plan(frame);
  }

 private:
  // The bounds hold for this many items together. A frame that lacks its pair is half of one.
  PreprocessingPlan fitted(Size image, double items) const {
    const int64_t whole = std::max<int64_t>(int64_t(std::nearbyint(items)), 1);
    const double pixels = items * double(image.area());
    Size canvas = canvas_of(image);
    if (whole * canvas.area() < least_) {
      const double lack = std::sqrt(double(least_) / pixels);
      canvas = canvas_of({int64_t(std::ceil(image.width * lack)), int64_t(std::ceil(image.height * lack))});
    }
    if (whole * canvas.area() > most_) {
      canvas = tile;
      for (int64_t low = 1, high = image.height; low <= high;) {
        const int64_t height = (low + high) / 2;
        const Size tried = canvas_of({std::max<int64_t>(image.width * height / image.height, 1), height});
        if (whole * tried.area() <= most_) {
          canvas = tried;
          low = height + 1;
        } else {
          high = height - 1;
        }
      }
    }
    const double scale = std::min(ratio(canvas.width, image.width), ratio(canvas.height, image.height));
    return padded(scaled(image, pixels < double(least_) ? scale : std::min(scale, 1.0)), canvas);
  }

  static Size scaled(Size image, double scale) {
    return {std::max<int64_t>(int64_t(image.width * scale), 1), std::max<int64_t>(int64_t(image.height * scale), 1)};
  }

  Size canvas_of(Size size) const {
    return {ceiling(size.width, tile.width) * tile.width, ceiling(size.height, tile.height) * tile.height};
  }

  PreprocessingPlan padded(Size size, Size canvas) const {
    const Cut grid{canvas.height / tile.height, canvas.width / tile.width};
    return {{stretch(size), Pad{canvas, {}, false}, grid}, grid, true};
  }

  int64_t most_, least_ = 0;  // pixels, or 0 if small images are not enlarged
  int64_t longest_edge_ = 0;  // or 0 if the image gets the largest grid that fits
  int64_t merge_ = 2;         // the edge of a merged patch, in patches
  bool whole_clip_ = false;   // whether `least_` and `most_` bound all of a video's items together
};

}  // namespace vb
