#include <iostream>
#include <visionbridge/visionbridge.hpp>

int main(int, char** words) {
  const visionbridge::Encoder encoder(words[1]);
  const std::vector<uint8_t> grey(60 * 40 * 3, 128);
  const visionbridge::Features features = encoder.encode({visionbridge::rgb_pixels(grey.data(), 60, 40)});
  std::cout << features.shapes[0].tokens << " " << features.rows.back();
}
