// Opening a bundle and checking its files.
#pragma once

#include <filesystem>

#include "bundle/manifest.hpp"

namespace vb {

class Bundle {
 public:
  explicit Bundle(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // The path of a listed file, once its size and checksum have been compared.
  std::filesystem::path checked(const std::string& name) const;
  // Compares the size and checksum of a copy of a listed file.
  void check(const std::string& name, const std::filesystem::path& copy) const;
  std::string read(const std::string& name) const;
  [[noreturn]] void damaged(const std::string& cause) const;

 private:
  std::filesystem::path folder_;
  Manifest manifest_;
};

// A private copy of a bundle's file, for a library that maps the file and so would see any later change to it. The
// destructor removes the copy from the disk, and the library's mapping stays valid.
class TemporaryCopy {
 public:
  TemporaryCopy(const Bundle& bundle, const std::string& name);
  TemporaryCopy(const TemporaryCopy&) = delete;
  ~TemporaryCopy();

  // Empty if there was nowhere to put it.
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path folder_, path_;
};

}  // namespace vb
