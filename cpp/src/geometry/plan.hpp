// A preprocessing plan: the steps that make an image's tiles. A rule makes it from the image's size alone.
#pragma once

#include <optional>
#include <variant>

#include "shapes.hpp"

namespace vb {

struct Manifest;
enum class Filter { bilinear, bicubic, lanczos };

// Along one axis: resample to `length` pixels, and keep `kept` of them from `start`.
struct Span {
  int64_t length, start, kept;
};
struct Resize {
  Span x, y;
};
// The step that resizes the whole image to this size.
inline Resize stretch(Size size) { return {{size.width, 0, size.width}, {size.height, 0, size.height}}; }
// Put the image in the middle of a larger image, or in its top left corner.
struct Pad {
  Size size;
  Colour fill;
  bool centred = true;
};
// Cut the image as it now is into tiles, row by row.
struct Cut {
  int64_t rows = 1, columns = 1;
  // The image is a grid of this many pictures, and each is cut in turn into `rows` and `columns` of its own.
  int64_t down = 1, across = 1;
};
// Go back to a part of the image as it was given.
struct Restart {
  int64_t left, top;
  Size size;
};

// How to drop the embeddings of the padding that was put around an image.
struct Unpadding {
  int64_t side;           // embeddings along a tile's edge
  int64_t top, left;      // the margins to drop, on both sides, from the grid of embeddings
  int64_t rows, columns;  // what the rest is resampled to
};

// How a video's items, which are its frames or pairs of them, make its embeddings.
struct Clip {
  int64_t items;
  int64_t places;  // the embeddings that the tower gives for one item, without any newline or DeepStack layers
};

struct PreprocessingPlan {
  std::vector<std::variant<Resize, Pad, Cut, Restart>> steps;
  Cut grid{0, 0};       // as in vb_shape
  bool native = false;  // each cut makes one item of a batch; otherwise each tile is one
  std::optional<Unpadding> unpadding{};
  bool overview_first = false;  // the LLM reads the last of the views first
  // plan_image works these out from the steps. There is one cut for each picture.
  std::vector<Cut> cuts{};
  int64_t tiles = 0, tokens = 0, tile_tokens = 0;
  // If set, `tokens` is a whole video's, and the rest is for each of its frames.
  std::optional<Clip> clip{};
};

// The plan of the manifest's rule for an upright image. Throws if following it would take too much memory.
PreprocessingPlan plan_image(const Manifest& manifest, Size image, bool among_others);
// The same for a video of this many frames, in a bundle that takes one. Throws if it has more than `most_tokens`.
PreprocessingPlan plan_clip(const Manifest& manifest, Size frame, int64_t frames);

}  // namespace vb
