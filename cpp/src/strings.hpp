// Python's operations on strings.
#pragma once

#include <string>
#include <vector>

namespace vb {

inline std::string repeated(const std::string& text, size_t count, const std::string& between = "") {
  std::string result;
  for (size_t index = 0; index < count; ++index) result += index ? between + text : text;
  return result;
}

// An empty separator is found nowhere.
inline std::vector<std::string> split(const std::string& text, const std::string& separator) {
  std::vector<std::string> pieces;
  size_t start = 0;
  for (size_t at; !separator.empty() && (at = text.find(separator, start)) != std::string::npos;
       start = at + separator.size())
    pieces.push_back(text.substr(start, at - start));
  pieces.push_back(text.substr(start));
  return pieces;
}

inline size_t occurrences(const std::string& text, const std::string& part) { return split(text, part).size() - 1; }

inline std::string replaced(const std::string& text, const std::string& old_part, const std::string& new_part) {
  std::string result;
  for (const std::string& piece : split(text, old_part)) result += piece + new_part;
  return result.substr(0, result.size() - new_part.size());
}

}  // namespace vb
