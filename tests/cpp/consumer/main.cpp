#include <iostream>
#include <visionbridge/visionbridge.hpp>

int main(int, char** words) {
  const visionbridge::Encoder encoder(words[1]);
  const std::vector<uint8_t> grey(60 * 40 * 3, 128);
  const visionbridge::Features features = encoder.encode({visionbridge::rgb_pixels(grey.data(), 60, 40)});
  // Release 0.2.0 allowed these braced arguments, which an overload for video would make ambiguous.
  if (encoder.prepare({}).values() || !encoder.encode({}).rows.empty()) return 1;
  encoder.expand_prompt("Hello", {});
  std::cout << features.shapes[0].tokens << " " << features.rows.back();
}
