// Failures travel as this exception, which api.cpp turns into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>

#include "visionbridge/visionbridge.h"

namespace vb {

struct Failure : std::runtime_error {
  Failure(vb_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  vb_status status;
};

template <class... Parts>
[[noreturn]] void fail(vb_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Failure(status, message.str());
}

inline void require_room(const char* name, const void* buffer, size_t capacity, size_t needed) {
  if (capacity < needed)
    fail(VB_BUFFER_TOO_SMALL, name, " has room for ", capacity, " values, and needs ", needed, ".");
  if (needed && !buffer) fail(VB_INVALID_ARGUMENT, name, " is null.");
}

}  // namespace vb
