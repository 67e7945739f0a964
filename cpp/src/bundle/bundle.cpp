#include "bundle/bundle.hpp"

#include <openssl/evp.h>

#include <cstdlib>
#include <fstream>
#include <memory>

#include "error.hpp"

namespace vb {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> contents(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  std::string data(error ? 0 : size, '\0');
  if (error || !std::ifstream(path, std::ios::binary).read(data.data(), data.size())) return std::nullopt;
  return data;
}

std::string sha256(const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!context || !EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr))
    fail(VB_INTERNAL, "OpenSSL has no SHA-256.");
  std::ifstream stream(path, std::ios::binary);
  std::vector<char> block(1 << 18);
  while (stream.read(block.data(), block.size()).gcount())
    EVP_DigestUpdate(context.get(), block.data(), stream.gcount());
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  std::string hex;
  for (unsigned char byte : digest) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return hex;
}

}  // namespace

Bundle::Bundle(const fs::path& folder) : folder_(folder) {
  const auto text = contents(folder / "bundle.json");
  if (!text) fail(VB_BAD_BUNDLE, folder.string(), " is not a bundle: cannot read its bundle.json.");
  try {
    manifest_ = parse_manifest(*text);
  } catch (const Failure&) {
    throw;
  } catch (const std::exception& error) {
    damaged(std::string("bundle.json is not valid (") + error.what() + ")");
  }
}

void Bundle::damaged(const std::string& cause) const {
  fail(VB_BAD_BUNDLE, "The bundle ", folder_.string(), " is damaged: ", cause, ". Copy it again, or export it again.");
}

fs::path Bundle::checked(const std::string& name) const {
  check(name, folder_ / name);
  return folder_ / name;
}

void Bundle::check(const std::string& name, const fs::path& copy) const {
  const auto listed = manifest_.files.find(name);
  if (listed == manifest_.files.end()) damaged("bundle.json has no checksum for " + name);
  std::error_code error;
  const auto size = fs::file_size(copy, error);
  if (error) damaged(name + " is missing");
  if (size != listed->second.size)
    damaged(name + " has " + std::to_string(size) + " bytes instead of " + std::to_string(listed->second.size));
  if (sha256(copy) != listed->second.sha256) damaged(name + " does not match its checksum");
}

std::string Bundle::read(const std::string& name) const {
  auto data = contents(checked(name));
  if (!data) damaged(name + " cannot be read");
  return std::move(*data);
}

TemporaryCopy::TemporaryCopy(const Bundle& bundle, const std::string& name) {
  std::error_code error;
  std::string folder = fs::temp_directory_path(error) / "visionbridge-XXXXXX";
  if (error || !bundle.manifest().files.count(name) || !mkdtemp(folder.data())) return;
  folder_ = folder;
  if (fs::copy_file(bundle.folder() / name, folder_ / name, error)) path_ = folder_ / name;
}

TemporaryCopy::~TemporaryCopy() {
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

}  // namespace vb
