#include <png.h>

#include <cctype>
#include <cstdio>
#include <cstring>
#include <utility>

#include "error.hpp"
#include "media/decoding.hpp"

namespace vb {
namespace {

struct Reader {
  explicit Reader(std::string_view file) : rest(file) {
    auto stop = [](png_structp png, png_const_charp cause) {
      auto* self = static_cast<Reader*>(png_get_error_ptr(png));
      std::snprintf(self->message, sizeof self->message, "%s", cause);
      png_longjmp(png, 1);
    };
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, stop, [](png_structp, png_const_charp) {});
    if (!png || !(info = png_create_info_struct(png))) {
      png_destroy_read_struct(&png, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_read_fn(png, this, [](png_structp png, png_bytep target, size_t count) {
      std::string_view& rest = static_cast<Reader*>(png_get_io_ptr(png))->rest;
      if (rest.size() < count) png_error(png, "the file is truncated");
      std::memcpy(target, rest.data(), count);
      rest.remove_prefix(count);
    });
  }
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }

  // `calls` may own nothing that needs destroying, since the library leaves it by a jump.
  template <class Calls>
  bool attempt(Calls calls) {
    if (setjmp(png_jmpbuf(png))) return false;
    calls();
    return true;
  }

  std::string_view rest;
  png_structp png = nullptr;
  png_infop info = nullptr;
  char message[200] = {};
};

// ImageMagick's form of EXIF: three lines of heading, and then hexadecimal.
std::string from_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string digits, bytes;
  for (char digit : text) {
    if (std::isxdigit(static_cast<unsigned char>(digit))) digits += digit;
    if (digits.size() == 2) bytes += char(std::stoi(std::exchange(digits, ""), nullptr, 16));
  }
  return bytes.compare(0, 4, "Exif") == 0 && bytes.size() > 6 ? bytes.substr(6) : bytes;
}

void read_metadata(const Reader& reader, Stored& stored) {
  png_textp texts = nullptr;
  for (int index = png_get_text(reader.png, reader.info, &texts, nullptr); index-- > 0;) {
    const std::string_view key = texts[index].key, text = texts[index].text ? texts[index].text : "";
    if (key == "XML:com.adobe.xmp") stored.xmp = text;
    if (key == "Raw profile type exif") stored.exif = from_raw_profile(text);
  }
  png_uint_32 size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(reader.png, reader.info, &size, &exif))
    stored.exif.assign(reinterpret_cast<const char*>(exif), size);
}

}  // namespace

Stored decode_png(std::string_view file) {
  Reader reader(file);
  png_structp png = reader.png;
  png_infop info = reader.info;
  if (!reader.attempt([&] { png_read_info(png, info); })) fail(VB_BAD_IMAGE, reader.message);
  Stored stored{Picture(checked_size(png_get_image_width(png, info), png_get_image_height(png, info))), {}, {}};
  const Picture& picture = stored.picture;
  const int type = png_get_color_type(png, info);
  const bool transparent = (type & PNG_COLOR_MASK_ALPHA) || png_get_valid(png, info, PNG_INFO_tRNS);
  const bool read = reader.attempt([&] {
    png_set_expand(png);
    // Pillow keeps 16 bits only of plain grey, which Python then rounds.
    (type == PNG_COLOR_TYPE_GRAY ? png_set_scale_16 : png_set_strip_16)(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; ++pass)
      for (int64_t y = 0; y < picture.size.height; ++y) png_read_row(png, picture.line(y), nullptr);
  });
  if (!read) fail(VB_BAD_IMAGE, reader.message);
  reader.attempt([&] { png_read_end(png, info); });  // the pixels are whole, whatever follows them
  read_metadata(reader, stored);
  for (uint8_t *pixel = picture.first, *end = picture.line(picture.size.height); transparent && pixel < end; pixel += 4)
    for (int channel = 0; channel < 3 && pixel[3] < 255; ++channel)
      pixel[channel] = over_255(pixel[channel] * pixel[3] + 255 * (255 - pixel[3]));
  return stored;
}

}  // namespace vb
