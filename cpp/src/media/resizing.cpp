#include "media/resizing.hpp"

#include <cmath>
#include <cstring>

#include "parallel.hpp"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(VISIONBRIDGE_NO_SIMD)
#include <immintrin.h>
#define VB_AVX2 __attribute__((target("avx2")))
#endif

namespace vb {
namespace {

// The precision of fixed-point weights depends on the largest of them all, so only a whole span is exact. But the whole
// of a very thin image, enlarged, would not fit in memory.
constexpr int64_t kLongestWholeSpan = 8192;
constexpr int64_t kStripLines = 32, kProductsForAThread = 1 << 20;

double kernel(Filter filter, double distance) {
  const double x = std::abs(distance), pi = 3.14159265358979323846;
  if (filter == Filter::bilinear) return x < 1 ? 1 - x : 0;
  if (filter == Filter::bicubic)
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
  return x == 0 ? 1 : x < 3 ? std::sin(pi * x) / (pi * x) * (std::sin(pi * x / 3) / (pi * x / 3)) : 0;
}

// For each output pixel: its first source pixel, and `count` weights, followed by zeros up to a multiple of four.
struct Taps {
  Taps(int64_t length, const Span& span, Filter filter) {
    const double scale = double(length) / double(span.length), stretch = std::max(scale, 1.0);
    const double radius = (filter == Filter::bilinear ? 1 : filter == Filter::bicubic ? 2 : 3) * stretch;
    count = std::min(int64_t(std::ceil(2 * radius)), length);
    padded = (count + 3) / 4 * 4;
    const Span computed = span.length <= kLongestWholeSpan ? Span{span.length, 0, span.length} : span;
    std::vector<double> exact, own(count);
    double largest = 0;
    for (int64_t pixel = computed.start; pixel < computed.start + computed.kept; ++pixel) {
      const double centre = (pixel + 0.5) * scale;
      const int64_t start = std::clamp<int64_t>(int64_t(std::floor(centre - radius + 0.5)), 0, length - count);
      double sum = 0;
      for (int64_t tap = 0; tap < count; ++tap)
        sum += own[tap] = kernel(filter, (start + tap + 0.5 - centre) / stretch);
      for (double& weight : own) largest = std::max(largest, weight /= sum);
      if (pixel < span.start || pixel >= span.start + span.kept) continue;
      first.push_back(start);
      exact.insert(exact.end(), own.begin(), own.end());
      exact.resize(first.size() * padded);
    }
    while (bits < 21 && std::round(largest * (2 << bits)) < 1 << 15) ++bits;
    for (double weight : exact) weights.push_back(int16_t(std::round(weight * (1 << bits))));
  }

  const int16_t* of(int64_t pixel) const { return &weights[pixel * padded]; }

  uint8_t apply(int64_t pixel, const uint8_t* source, int64_t step) const {
    int32_t sum = 1 << (bits - 1);
    for (int64_t tap = 0; tap < count; ++tap) sum += of(pixel)[tap] * source[tap * step];
    return uint8_t(std::clamp(sum >> bits, 0, 255));
  }

  int64_t count, padded;
  int bits = 1;
  std::vector<int64_t> first;
  std::vector<int16_t> weights;
};

#ifdef VB_AVX2
bool has_avx2() { return __builtin_cpu_supports("avx2"); }

VB_AVX2 inline __m256i pair_at(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, 4);
  return _mm256_set1_epi32(pair);
}

// Four lines at once, two to a register.
VB_AVX2 void across_four(const Picture& source, const Picture& target, int64_t y, const Taps& taps) {
  const __m256i low =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
  const __m256i high =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
  const int64_t stride = source.stride, padded = taps.padded, width = target.size.width, target_stride = target.stride;
  const __m128i bits = _mm_cvtsi32_si128(taps.bits);
  const __m256i half = _mm256_set1_epi32(1 << (taps.bits - 1));
  const uint8_t* lines = source.line(y);
  const int64_t* first = taps.first.data();
  const int16_t* weights = taps.weights.data();
  uint8_t* out = target.line(y);
  for (int64_t x = 0; x < width; ++x, out += 4) {
    __m256i sums[2] = {half, half};
    const uint8_t* at = lines + first[x] * 4;
    for (int64_t tap = 0; tap < padded; tap += 4, at += 16, weights += 4) {
      for (int pair = 0; pair < 2; ++pair) {
        const __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(at + (2 * pair + 1) * stride),
                                                   reinterpret_cast<const __m128i*>(at + 2 * pair * stride));
        sums[pair] =
            _mm256_add_epi32(sums[pair], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, low), pair_at(weights)));
        sums[pair] =
            _mm256_add_epi32(sums[pair], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, high), pair_at(weights + 2)));
      }
    }
    const __m256i words = _mm256_packs_epi32(_mm256_sra_epi32(sums[0], bits), _mm256_sra_epi32(sums[1], bits));
    const __m256i bytes = _mm256_packus_epi16(words, words);
    const int32_t results[4] = {_mm256_extract_epi32(bytes, 0), _mm256_extract_epi32(bytes, 4),
                                _mm256_extract_epi32(bytes, 1), _mm256_extract_epi32(bytes, 5)};
    for (int line = 0; line < 4; ++line) std::memcpy(out + line * target_stride, &results[line], 4);
  }
}

// Returns how many of the line's bytes it wrote. The caller does the rest.
VB_AVX2 int64_t down_wide(const Picture& source, const Picture& target, int64_t y, const Taps& taps) {
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (taps.bits - 1));
  const __m128i bits = _mm_cvtsi32_si128(taps.bits);
  const int64_t stride = source.stride, count = taps.count, bytes = target.size.width * 4 / 32 * 32;
  const uint8_t* lines = source.line(taps.first[y]);
  const int16_t* weights = taps.of(y);
  uint8_t* out = target.line(y);
  for (int64_t x = 0; x < bytes; x += 32) {
    __m256i sums[4] = {half, half, half, half};
    for (int64_t tap = 0; tap < count; tap += 2) {
      const uint8_t* at = lines + tap * stride + x;
      const __m256i upper = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)), pair = pair_at(weights + tap);
      const __m256i lower = tap + 1 < count ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at + stride)) : zero;
      const __m256i mixed[2] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
      for (int part = 0; part < 2; ++part) {
        sums[2 * part] =
            _mm256_add_epi32(sums[2 * part], _mm256_madd_epi16(_mm256_unpacklo_epi8(mixed[part], zero), pair));
        sums[2 * part + 1] =
            _mm256_add_epi32(sums[2 * part + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(mixed[part], zero), pair));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_sra_epi32(sum, bits);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                                                 _mm256_packs_epi32(sums[2], sums[3])));
  }
  return bytes;
}
#endif

void across(const Picture& source, const Picture& target, int64_t y, int64_t end, const Taps& taps) {
#ifdef VB_AVX2
  for (; has_avx2() && y + 4 <= end; y += 4) across_four(source, target, y, taps);
#endif
  for (; y < end; ++y)
    for (int64_t at = 0; at < target.size.width * 4; ++at)
      target.line(y)[at] = taps.apply(at / 4, source.line(y) + taps.first[at / 4] * 4 + at % 4, 4);
}

void down(const Picture& source, const Picture& target, int64_t y, int64_t end, const Taps& taps) {
  for (; y < end; ++y) {
    int64_t at = 0;
#ifdef VB_AVX2
    if (has_avx2()) at = down_wide(source, target, y, taps);
#endif
    for (; at < target.size.width * 4; ++at)
      target.line(y)[at] = taps.apply(y, source.line(taps.first[y]) + at, source.stride);
  }
}

Picture resample(const Picture& source, const Span& span, bool horizontal, Filter filter, size_t threads) {
  const auto [width, height] = source.size;
  const Size size = horizontal ? Size{span.kept, height} : Size{width, span.kept};
  if ((horizontal ? width : height) == span.length)
    return source.part(horizontal * span.start, !horizontal * span.start, size);
  const Taps taps(horizontal ? width : height, span, filter);
  const Picture target(size);
  threads = std::min<size_t>(threads, size.area() * taps.count / kProductsForAThread + 1);
  parallel_for((size.height + kStripLines - 1) / kStripLines, threads, [&](size_t strip) {
    const int64_t y = strip * kStripLines;
    (horizontal ? across : down)(source, target, y, std::min(y + kStripLines, size.height), taps);
  });
  return target;
}

}  // namespace

Picture resize(const Picture& picture, const Resize& step, Filter filter, size_t threads) {
  return resample(resample(picture, step.x, true, filter, threads), step.y, false, filter, threads);
}

}  // namespace vb
