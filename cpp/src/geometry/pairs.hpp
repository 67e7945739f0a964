// What the native rules share whose tower may take a video's frames in pairs.
#pragma once

#include "geometry/rule.hpp"

namespace vb {

// With `frames` at 2, the graph also takes a pair: the first frame's merged patches, and then the second's.
class PairingRule : public NativeRule {
 public:
  explicit PairingRule(Record& settings) : NativeRule(settings) {
    if (const auto frames = settings.optional("frames")) frames_ = frames->positive(2);
  }

  int64_t frames_in_item() const override { return frames_; }

  std::vector<Tensor> graph_inputs() const override {
    std::vector<Tensor> inputs = NativeRule::graph_inputs();
    if (frames_ > 1) inputs[0].shape[1] = "patches";
    return inputs;
  }

 protected:
  int64_t frames_ = 1;
};

}  // namespace vb
