#include "prompting/video.hpp"

#include <iomanip>
#include <locale>
#include <sstream>

#include "strings.hpp"

namespace vb {
namespace {

// In British English, below a million.
std::string in_words(size_t number) {
  static constexpr const char* kSmall[] = {
      "zero", "one",    "two",    "three",    "four",     "five",    "six",     "seven",     "eight",    "nine",
      "ten",  "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"};
  static constexpr const char* kTens[] = {"twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"};
  if (number < 20) return kSmall[number];
  if (number < 100) return kTens[number / 10 - 2] + (number % 10 ? "-" + in_words(number % 10) : "");
  const size_t size = number < 1000 ? 100 : 1000, rest = number % size;
  return in_words(number / size) + (size == 100 ? " hundred" : " thousand") +
         (rest ? (rest < 100 ? " and " : ", ") + in_words(rest) : "");
}

std::string two_digits(int64_t number) { return (number < 10 ? "0" : "") + std::to_string(number); }

// The program's locale may have a decimal comma, which the model has never seen.
std::string with_one_decimal(double value) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(1) << value;
  return text.str();
}

}  // namespace

std::string video_text(const VideoLayout& layout, const vb_media_shape& video, const std::string& frame_text) {
  const size_t items = item_count(layout, video), last = video.frames - 1;
  const auto duration = int64_t(video.timestamps[last]);
  std::string text = replaced(
      replaced(layout.start, "{count}", in_words(video.frames)), "{duration}",
      std::to_string(duration / 3600) + ":" + two_digits(duration / 60 % 60) + ":" + two_digits(duration % 60));
  const std::string placeholders =
      frame_text.empty() ? repeated(layout.placeholder, (video.shape.tokens - layout.newlines) / items) : frame_text;
  for (size_t index = 0; index < items; ++index) {
    // A pair's time is the middle of its frames'.
    const size_t first = index * layout.frames;
    const double time =
        (video.timestamps[first] + video.timestamps[std::min<size_t>(first + layout.frames - 1, last)]) / 2;
    std::string item = replaced(layout.item, "{number}", std::to_string(index + 1));
    item = replaced(item, "{seconds}", with_one_decimal(time));
    item = replaced(item, "{clock}", two_digits(int64_t(time) / 60) + ":" + two_digits(int64_t(time) % 60));
    item = replaced(item, "{first_seconds}", with_one_decimal(video.timestamps[first]));
    item = replaced(item, "{first_whole_seconds}", std::to_string(int64_t(video.timestamps[first])));
    text += (index ? layout.separator : "") + replaced(item, "{rows}", placeholders);
  }
  return text + replaced(layout.end, "{row}", layout.placeholder);
}

}  // namespace vb
