#include "media/decoding.hpp"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cstring>

#include "error.hpp"

namespace vb {
namespace {

constexpr size_t kMostPixels = 250'000'000;

// As Pillow does, XMP is asked only if EXIF does not say.
int orientation_of(const Stored& stored) {
  if (!stored.exif.empty()) {
    const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
    if (!data) throw std::bad_alloc();
    const std::string block = std::string("Exif\0\0", 6) + stored.exif;
    exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
    exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(block.data()), unsigned(block.size()));
    if (const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION)) {
      const ExifByteOrder order = exif_data_get_byte_order(data.get());
      if (entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) return exif_get_short(entry->data, order);
      return entry->format == EXIF_FORMAT_LONG && entry->size >= 4 ? int(exif_get_long(entry->data, order)) : 1;
    }
  }
  for (std::string_view tag : {"tiff:Orientation=\"", "tiff:Orientation>"})
    if (const size_t at = stored.xmp.find(tag); at != std::string::npos) return stored.xmp[at + tag.size()] - '0';
  return 1;
}

Picture upright(const Picture& stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const auto [width, height] = stored.size;
  const bool mirrored = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flipped = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const uint8_t* corner = stored.line(flipped ? height - 1 : 0) + (mirrored ? width - 1 : 0) * 4;
  int64_t across = mirrored ? -4 : 4, down = flipped ? -stored.stride : stored.stride;
  if (orientation >= 5) std::swap(across, down);
  Picture result(orientation >= 5 ? Size{height, width} : stored.size);
  constexpr int64_t kStrip = 64;  // columns, so that the lines being read stay in the cache
  for (int64_t left = 0; left < result.size.width; left += kStrip)
    for (int64_t y = 0; y < result.size.height; ++y)
      for (int64_t x = left, end = std::min(left + kStrip, result.size.width); x < end; ++x)
        std::memcpy(result.line(y) + x * 4, corner + y * down + x * across, 4);
  return result;
}

Picture from_rgb(const vb_image& image) {
  const Size size = checked_size(image.width, image.height);
  const size_t bytes = image.width * 3, stride = image.stride ? image.stride : bytes;
  if (stride < bytes || image.size < bytes || (image.size - bytes) / stride < image.height - 1)
    fail(VB_BAD_IMAGE, image.size, " bytes with a stride of ", stride, " are not ", image.width, " x ", image.height,
         " RGB pixels");
  Picture picture(size);
  for (int64_t y = 0; y < size.height; ++y) {
    const uint8_t* source = static_cast<const uint8_t*>(image.data) + y * stride;
    uint8_t* target = picture.line(y);
    for (int64_t x = 0; x + 1 < size.width; ++x) std::memcpy(target + x * 4, source + x * 3, 4);
    std::memcpy(target + size.width * 4 - 4, source + bytes - 3, 3);
  }
  return picture;
}

}  // namespace

Size checked_size(size_t width, size_t height) {
  if (!width || !height) fail(VB_BAD_IMAGE, "it has no pixels");
  if (width > kMostPixels / height)
    fail(VB_BAD_IMAGE, "it has ", width, " x ", height, " pixels, and the limit is ", kMostPixels / 1'000'000,
         " megapixels");
  return {int64_t(width), int64_t(height)};
}

Picture decode(const vb_image& image) {
  if (!image.data && image.size) fail(VB_INVALID_ARGUMENT, "its data is null");
  if (image.width || image.height) return from_rgb(image);
  const std::string_view file(static_cast<const char*>(image.data), image.size);
  const bool jpeg = file.substr(0, 3) == "\xff\xd8\xff";
  if (!jpeg && file.substr(0, 4) != "\x89PNG") fail(VB_BAD_IMAGE, "it is not a JPEG or PNG image");
  const Stored stored = jpeg ? decode_jpeg(file) : decode_png(file);
  return upright(stored.picture, orientation_of(stored));
}

}  // namespace vb
