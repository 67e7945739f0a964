// The rule of CLIP, SigLIP and other towers that see an image as one tile.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// Pad to a square, resize, then cut out the centre.
class FixedSize : public TiledRule {
 public:
  explicit FixedSize(Record& settings)
      : TiledRule(settings),
        even_crop_(settings.flag("even_crop", false)),
        tall_first_(settings.flag("tall_first", false)) {
    if (const Json resize = settings["resize"]; resize.is_list())
      size_ = resize.size();
    else
      shorter_edge_ = resize.positive();
    square_fill_ = colour(settings, "square_fill");
    corner_fill_ = colour(settings, "corner_fill");
    if (corner_fill_ && (shorter_edge_ || !(size_ == tile) || square_fill_ || tall_first_))
      invalid("geometry.corner_fill needs a resize to the tile, and no square_fill or tall_first");
    if (const auto least = settings.nullable("least_edge")) least_edge_ = least->positive();
    const bool holds_it = !shorter_edge_ && size_ == tile && tile.width == tile.height && least_edge_ <= tile.width;
    if (least_edge_ && !(square_fill_ && holds_it))
      invalid("geometry.least_edge needs a square_fill, and a resize to a square tile that holds it");
  }

  PreprocessingPlan plan(Size image) const override {
    if (corner_fill_) return in_corner(image);
    if (least_edge_) return in_centre(image);
    PreprocessingPlan plan;
    Size size = image;
    if (square_fill_ && size.width != size.height) {
      size = {longer(image), longer(image)};
      plan.steps.push_back(Pad{size, *square_fill_});
    }
    const Size given = size;
    if (const int64_t edge = shorter_edge_) {
      const auto other = int64_t(ratio(edge * longer(size), shorter(size)));
      size = size.width <= size.height ? Size{edge, other} : Size{other, edge};
    } else {
      size = size_;
    }
    auto centre = [&](int64_t length, int64_t kept) {
      const double margin = std::max<int64_t>(length - kept, 0) / 2.0;
      return Span{length, int64_t(even_crop_ ? std::nearbyint(margin) : margin), std::min(length, kept)};
    };
    Span x = centre(size.width, tile.width), y = centre(size.height, tile.height);
    if (tall_first_ && given.height - size.height > 2 * std::max<int64_t>(given.width - size.width, 0)) {
      plan.steps.push_back(Resize{{given.width, 0, given.width}, y});
      y = {y.kept, 0, y.kept};
    }
    plan.steps.insert(plan.steps.end(), {Resize{x, y}, Pad{tile, {}}, Cut{}});
    return plan;
  }

  bool gives_one_item() const override { return true; }

 private:
  static std::optional<Colour> colour(Record& settings, const char* name) {
    const auto fill = settings.nullable(name);
    if (!fill) return std::nullopt;
    const std::vector<Json> levels = fill->list(3, 3);
    Colour result{};
    for (size_t channel = 0; channel < 3; ++channel) result[channel] = uint8_t(levels[channel].integer(0, 255));
    return result;
  }

  PreprocessingPlan in_corner(Size image) const {
    const double scale = std::min(ratio(tile.width, image.width), ratio(tile.height, image.height));
    const Size size{int64_t(double(image.width) * scale), int64_t(double(image.height) * scale)};
    if (!size.area()) too_thin(image, "which would shrink its short edge to nothing");
    return {{stretch(size), Pad{tile, *corner_fill_, false}, Cut{}}};
  }

  PreprocessingPlan in_centre(Size image) const {
    const double scale = ratio(tile.width, longer(image));
    const auto scaled = [&](int64_t edge) { return std::max(int64_t(std::nearbyint(edge * scale)), least_edge_); };
    return {{stretch({scaled(image.width), scaled(image.height)}), Pad{tile, *square_fill_}, Cut{}}};
  }

  int64_t least_edge_ = 0;    // 0 if the image is padded before it is resized
  int64_t shorter_edge_ = 0;  // 0 if the image is resized to `size_`
  Size size_;
  std::optional<Colour> square_fill_, corner_fill_;
  bool even_crop_, tall_first_;
};

}  // namespace vb
