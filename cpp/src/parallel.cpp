#include "parallel.hpp"

#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>
#ifdef __linux__
#include <sched.h>
#endif

namespace vb {
namespace {

namespace fs = std::filesystem;

// A container's CPU quota, in cores: the smallest quota of its control group and of the groups above it.
double cpu_quota() {
  double least = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, name;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, name);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      const fs::path folder = "/sys/fs/cgroup" / fs::path(controllers) / group;
      double quota = 0, period = 0;
      if (controllers.empty()) {  // version 2
        std::ifstream(folder / "cpu.max") >> quota >> period;
      } else {
        std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
        std::ifstream(folder / "cpu.cfs_period_us") >> period;
      }
      if (quota > 0 && period > 0) least = std::min(least, quota / period);
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace

size_t cores() {
  size_t allowed = std::max(std::thread::hardware_concurrency(), 1u);
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) allowed = CPU_COUNT(&set);
#endif
  return size_t(std::ceil(std::min(double(allowed), cpu_quota())));
}

}  // namespace vb
