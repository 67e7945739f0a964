#include <csetjmp>
#include <cstdio>
// Each of these headers needs the one above it. The messages' numbers depend on the version that jpeglib.h defines.
#include <jpeglib.h>

// clang-format off
#include <jerror.h>
// clang-format on

#include "error.hpp"
#include "media/decoding.hpp"

namespace vb {
namespace {

constexpr int kMostScans = 500;  // each costs a pass over the image, and takes a few bytes of the file

constexpr const char* kTruncated = "the file is truncated, or its data is damaged";

struct Reader {
  Reader() {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = [](j_common_ptr common) {
      char text[JMSG_LENGTH_MAX];
      common->err->format_message(common, text);
      stop(common, static_cast<Reader*>(common->client_data)->lacks_end ? kTruncated : text);
    };
    // A missing end marker is no fault if all the data is there. Other warnings are of damage that Python reads past
    // too.
    errors.emit_message = [](j_common_ptr common, int level) {
      const int code = common->err->msg_code;
      if (level < 0 && code == JWRN_JPEG_EOF) static_cast<Reader*>(common->client_data)->lacks_end = true;
      if (level < 0 && (code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC)) stop(common, kTruncated);
    };
    progress.progress_monitor = [](j_common_ptr common) {
      if (reinterpret_cast<j_decompress_ptr>(common)->input_scan_number > kMostScans)
        stop(common, "it has too many scans");
    };
  }
  ~Reader() { jpeg_destroy_decompress(&info); }

  static void stop(j_common_ptr common, const char* cause) {
    auto* self = static_cast<Reader*>(common->client_data);
    std::snprintf(self->message, sizeof self->message, "%s", cause);
    std::longjmp(self->exit, 1);
  }

  // `calls` may own nothing that needs destroying, since the library leaves it by a jump.
  template <class Calls>
  void guarded(Calls calls) {
    if (setjmp(exit)) fail(VB_BAD_IMAGE, message);
    calls();
  }

  jpeg_decompress_struct info{};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};
  std::jmp_buf exit;
  bool lacks_end = false;
  char message[JMSG_LENGTH_MAX] = {};
};

}  // namespace

Stored decode_jpeg(std::string_view file) {
  Reader reader;
  jpeg_decompress_struct& info = reader.info;
  reader.guarded([&] {
    jpeg_create_decompress(&info);
    info.progress = &reader.progress;
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info, TRUE);
  });
  Stored stored{Picture(checked_size(info.image_width, info.image_height)), {}, {}};
  for (jpeg_saved_marker_ptr marker = info.marker_list; marker; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.substr(0, 6) == std::string_view("Exif\0\0", 6)) stored.exif += data.substr(6);
    if (data.substr(0, 28) == "http://ns.adobe.com/xap/1.0/") stored.xmp = data;
  }
  const bool inks = info.num_components == 4;
  info.out_color_space = inks ? JCS_CMYK : JCS_EXT_RGBX;
  reader.guarded([&] {
    jpeg_start_decompress(&info);
    while (info.output_scanline < info.output_height) {
      JSAMPROW line = stored.picture.line(info.output_scanline);
      jpeg_read_scanlines(&info, &line, 1);
    }
  });
  // A progressive file that is cut between scans has a coarse version of every block.
  for (int component = 0; reader.lacks_end && info.progressive_mode && component < info.num_components; ++component)
    for (int missing_bits : info.coef_bits[component])
      if (missing_bits) fail(VB_BAD_IMAGE, kTruncated);
  // The inks are stored inverted, as Adobe's programs write them.
  for (uint8_t *pixel = stored.picture.first, *end = stored.picture.line(info.output_height); inks && pixel < end;
       pixel += 4)
    for (int channel = 0; channel < 3; ++channel)
      pixel[channel] = uint8_t(pixel[3] - over_255((255 - pixel[channel]) * pixel[3]));
  return stored;
}

}  // namespace vb
