// Opening a bundle and checking its files.
#pragma once

#include <filesystem>

#include "manifest.hpp"

namespace vb {

class Bundle {
 public:
  explicit Bundle(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // The path of a listed file, once its size and checksum have been compared.
  std::filesystem::path checked(const std::string& name) const;
  std::string read(const std::string& name) const;
  [[noreturn]] void damaged(const std::string& cause) const;

 private:
  std::filesystem::path folder_;
  Manifest manifest_;
};

}  // namespace vb
