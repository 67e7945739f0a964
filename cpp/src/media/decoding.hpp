// The one decoding policy: EXIF orientation applied, 16 bits scaled to 8, transparency on white, first frame.
#pragma once

#include <string>
#include <string_view>

#include "media/picture.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

Picture decode(const vb_image& image);
// Refuses a size that is empty or too large to decode.
Size checked_size(size_t width, size_t height);

// What a format's decoder gives: opaque pixels as they are stored, and any metadata that says how to turn them.
struct Stored {
  Picture picture;
  std::string exif, xmp;  // `exif` begins with its TIFF header
};
Stored decode_jpeg(std::string_view file);
Stored decode_png(std::string_view file);

// A product of two levels over 255, rounded.
inline uint8_t over_255(unsigned product) { return uint8_t((product + 128 + ((product + 128) >> 8)) >> 8); }

}  // namespace vb
