// Encodes one image into a .npy file of [tokens, hidden], or with DeepStack layers, [1 + layers, tokens, hidden].
#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <visionbridge/visionbridge.hpp>

namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr const char* kUsage =
    "Usage: visionbridge-encode BUNDLE IMAGE OUT.npy [--backend NAME] [--precision NAME] [--instruction ID,ID,...]\n"
    "                           [--threads N] [--time ROUNDS]\n";

constexpr const char* kHeader = "{'descr': '<f4', 'fortran_order': False, 'shape': (";

std::string read_file(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream || fs::is_directory(path)) throw std::runtime_error("Cannot read " + path + ".");
  std::ostringstream bytes;
  bytes << stream.rdbuf();
  return bytes.str();
}

// Whether a file may be replaced: it has the header that `write_npy` writes, or it is empty.
bool holds_embeddings(const fs::path& path) {
  if (!fs::is_regular_file(path)) return false;
  std::string header(128, '\0');
  std::ifstream(path, std::ios::binary).ignore(10).read(header.data(), header.size());
  header.resize(std::min(header.find(')'), header.size()));
  return fs::is_empty(path) ||
         (header.rfind(kHeader, 0) == 0 && header.find(", ", std::strlen(kHeader)) != header.npos);
}

void write_npy(const fs::path& path, const std::string& shape, const std::vector<float>& values) {
  std::string header = kHeader + shape + "), }";
  header.append(63 - (10 + header.size()) % 64, ' ') += '\n';
  const fs::path partial = path.string() + "." + std::to_string(std::random_device()()) + ".partial";
  std::ofstream stream(partial, std::ios::binary);
  stream.write("\x93NUMPY\x01\x00", 8) << char(header.size()) << char(0) << header;
  stream.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  stream.close();
  std::error_code error;
  if (stream) fs::rename(partial, path, error);
  if (stream && !error) return;
  fs::remove(partial, error);
  throw std::runtime_error("Cannot write " + path.string() + ".");
}

int whole_number(const std::string& text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != std::string::npos)
    throw std::runtime_error("'" + text + "' is not a whole number.");
  return std::stoi(text);
}

void print_times(const visionbridge::Encoder& encoder, const vb_image& image, const vb_prepare_options& options,
                 int rounds) {
  std::vector<double> preparing, whole;
  for (int round = 0; round < rounds; ++round) {
    const auto start = Clock::now();
    auto elapsed = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
    const visionbridge::Batch batch = encoder.prepare({image}, options);
    preparing.push_back(elapsed());
    std::vector<float> embeddings(batch.values());
    encoder.encode(batch, embeddings.data(), embeddings.size());
    whole.push_back(elapsed());
  }
  for (auto* times : {&preparing, &whole}) std::sort(times->begin(), times->end());
  std::cout << "{\"preprocessing\": " << preparing[rounds / 2] << ", \"bytes to rows\": " << whole[rounds / 2] << "}\n";
}

int run(const std::vector<std::string>& words) {
  std::map<std::string, std::string> settings{
      {"--backend", "auto"}, {"--precision", "auto"}, {"--instruction", ""}, {"--threads", "0"}, {"--time", "0"}};
  std::vector<std::string> paths;
  for (size_t index = 0; index < words.size(); ++index) {
    if (words[index] == "--help" || words[index] == "-h") return std::cout << kUsage, 0;
    if (settings.count(words[index]) && index + 1 < words.size())
      settings[words[index]] = words[index + 1], ++index;
    else
      paths.push_back(words[index]);
  }
  if (paths.size() != 3) return std::cerr << kUsage, 2;
  const fs::path out = paths[2];
  if (fs::exists(out) && !holds_embeddings(out))
    throw std::runtime_error(paths[2] + " exists and is not a .npy file of embeddings, so it is not replaced.");
  std::vector<int32_t> instruction;
  std::istringstream ids(settings["--instruction"]);
  for (std::string id; std::getline(ids, id, ',');) instruction.push_back(whole_number(id));
  const int rounds = whole_number(settings["--time"]);

  const std::string file = read_file(paths[1]);
  const visionbridge::Encoder encoder(paths[0], {settings["--backend"].c_str(), settings["--precision"].c_str(), 0,
                                                 whole_number(settings["--threads"])});
  const vb_info& info = encoder.info();
  std::cerr << "Backend " << info.backend << ", " << info.precision << "\n";
  const vb_prepare_options options{0, instruction.data(), instruction.size()};
  const visionbridge::Features features = encoder.encode({visionbridge::file_bytes(file)}, options);
  const std::string layers = info.deepstack ? std::to_string(1 + info.deepstack) + ", " : "";
  write_npy(out, layers + std::to_string(features.shapes[0].tokens) + ", " + std::to_string(info.hidden_size),
            features.rows);
  if (rounds) print_times(encoder, visionbridge::file_bytes(file), options, rounds);
  return 0;
}

}  // namespace

int main(int count, char** words) {
  try {
    return run({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
    const auto* ours = dynamic_cast<const visionbridge::Error*>(&error);
    return ours && ours->status == VB_GATE_FAILED ? 1 : 2;
  }
}
