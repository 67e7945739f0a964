// The parts of bundle.json that the runtime uses. docs/bundle-format.md describes them.
#pragma once

#include "bundle/video.hpp"
#include "geometry/rule.hpp"

namespace vb {

struct Layout {
  std::string single = "{rows}";
  std::optional<std::string> tile;
  std::string grid_start, tile_separator, row_end, overview;
  std::string line_break, fence, spacing, start, after_images, end;
  std::string place = "front", positions = "flat", attention = "causal";
  int64_t first_position = 0;
  std::string row_separator, label;
  bool overview_first = false, uneven = false;

  size_t position_axes() const { return positions == "xdrope" ? 4 : positions == "mrope" ? 3 : 1; }
};

// A token that ends an image, and whose embedding comes from the projector in place of the LLM's table.
struct EndToken {
  int64_t id;
  std::vector<float> embedding;
};

struct Text {
  std::string tokenizer, placeholder, marker, first_token;
  int64_t placeholder_id = -200;
  float embedding_scale = 1;
  Layout layout;
  std::optional<VideoLayout> video;
  std::optional<EndToken> end_token;
};

enum Metric { mean_cosine, worst_cosine, norm_error, mean_relative_error, relative_error, kMetrics };
inline constexpr std::array<const char*, kMetrics> kMetricNames = {"mean_cosine", "worst_cosine", "norm_error",
                                                                   "mean_relative_error", "relative_error"};

struct Limit {
  Metric metric;
  double bound;
  bool at_least;
};

struct Variant {
  std::string runtime_graph, weights;
  std::vector<Limit> limits;
};

struct Engine {
  std::string file, precision, library, version, target;
  std::vector<Shape> largest;  // each profile's largest shape of `pixels`
};

struct File {
  uint64_t size;
  std::string sha256;
};

struct Manifest {
  int64_t hidden_size, deepstack;
  int64_t embeddings_per_item;  // without DeepStack's; kDynamic if there is one for each merged patch
  int64_t longest_instruction;  // 0 if the tower reads none
  std::vector<Tensor> inputs;   // `pixels`, and then any tables
  std::string output, probes;
  std::shared_ptr<const Rule> geometry;
  Text text;
  std::optional<VideoSettings> video;  // set exactly if `text.video` is
  std::string no_video;                // why there is none, or empty in a bundle from before video
  std::map<std::string, Variant> variants;
  std::vector<Engine> engines;
  std::map<std::string, File> files;
};

// Throws a Failure for another format or a projector alone, and std::exception with the cause for damage. It must
// accept and refuse what Python does: tests/bundle/manifests.json holds both to the same cases.
Manifest parse_manifest(const std::string& json);
// The file name in this field, which must have a checksum.
std::string listed_file(const Json& value, const std::map<std::string, File>& files);

}  // namespace vb
