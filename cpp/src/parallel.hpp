// Work on several threads, with no pool to outlive a call or to be lost in a fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>
#ifdef __linux__
#include <sched.h>
#endif

namespace vb {

inline size_t cores() {
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return std::max(std::thread::hardware_concurrency(), 1u);
}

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
