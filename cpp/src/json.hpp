// Strict reading of JSON. A value of the wrong type or range throws std::invalid_argument, which names its field.
// Only json.cpp includes the whole of nlohmann/json, which is slow to compile.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "shapes.hpp"

namespace vb {

// The ranges of a manifest's numbers, as in records.py. They are far above any model's, and low enough that the
// geometry's products cannot overflow. kLargestCeiling is for a setting that is only compared with.
constexpr int64_t kLargestLength = 1 << 16, kLargestCount = 1 << 10, kLargestInt32 = (int64_t{1} << 31) - 1,
                  kLargestCeiling = int64_t{1} << 53;

[[noreturn]] void invalid(const std::string& cause);

class Json {
 public:
  static Json parse(const std::string& text);

  bool is_null() const;
  bool is_text() const;
  bool is_list() const;

  bool flag() const;
  double number() const;
  int64_t integer(int64_t least, int64_t most) const;
  int64_t positive(int64_t most = kLargestLength) const { return integer(1, most); }
  std::string text() const;
  std::string one_of(const std::vector<const char*>& choices) const;
  // [width, height]
  Size size() const;
  std::vector<Json> list(size_t fewest = 0, size_t most = SIZE_MAX) const;
  std::map<std::string, Json> fields() const;

  // Such as "geometry.tile". The elements of a list have the list's path.
  const std::string& path() const { return path_; }

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string path);
  void expect(bool holds, const std::string& kind) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string path_;
};

// An object whose every field must be read, since an unknown one may be a setting that changes results.
class Record {
 public:
  explicit Record(const Json& value);
  ~Record();

  // A field that must be there.
  Json operator[](const std::string& name);
  // A field that may be left out.
  std::optional<Json> optional(const std::string& name);
  // A field that may be left out or be null.
  std::optional<Json> nullable(const std::string& name);

  // Fields that may be left out, with their defaults. That of a choice is the first.
  bool flag(const std::string& name, bool otherwise);
  std::string text(const std::string& name, const char* otherwise);
  std::string one_of(const std::string& name, const std::vector<const char*>& choices);
  std::vector<Json> list(const std::string& name);
  std::map<std::string, Json> fields(const std::string& name);

  // Throws if a field has not been read.
  void finish() const;

 private:
  std::map<std::string, Json> unread_;
  std::string where_;
};

}  // namespace vb
