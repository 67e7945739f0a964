// Work on several threads, with no pool to outlive a call or to be lost in a fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace vb {

// The number of cores that this process may use, within its container's quota.
size_t cores();

// Calls work(index) for each index. An exception stops the rest, and is thrown here.
template <class Work>
void parallel_for(size_t count, size_t threads, const Work& work) {
  std::atomic<size_t> next{0};
  auto drain = [&] {
    try {
      for (size_t index; (index = next++) < count;) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(count, threads)) helpers.push_back(std::async(std::launch::async, drain));
  drain();
  for (auto& helper : helpers) helper.get();
}

}  // namespace vb
