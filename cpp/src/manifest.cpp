#include "manifest.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include "error.hpp"

namespace vb {
namespace {

using nlohmann::json;
constexpr int64_t kFormatVersion = 3;
// Far above any model's, and low enough that no product of them overflows.
constexpr int64_t kLongestEdge = 1 << 16, kMostPixels = int64_t{1} << 31, kMostTiles = 1 << 10;

int64_t number(const json& value, const std::string& name, int64_t least, int64_t most) {
  if (!value.is_number_integer() || value.get<int64_t>() < least || value.get<int64_t>() > most)
    throw std::out_of_range(name + " must be a whole number from " + std::to_string(least) + " to " +
                            std::to_string(most));
  return value.get<int64_t>();
}

Size size_of(const json& pair, const std::string& name) {
  return {number(pair.at(0), name, 1, kLongestEdge), number(pair.at(1), name, 1, kLongestEdge)};
}

// An object whose every field must be asked for: an unknown one may be a setting that changes results.
class Record {
 public:
  explicit Record(const json& value) : value_(value) {}

  const json& operator[](const std::string& name) {
    seen_.insert(name);
    return value_.at(name);
  }
  bool has(const std::string& name) {
    seen_.insert(name);
    return value_.contains(name) && !value_.at(name).is_null();
  }
  template <class T>
  T get(const std::string& name, T otherwise) {
    return has(name) ? value_.at(name).get<T>() : otherwise;
  }
  std::string text(const std::string& name, const char* otherwise = "") { return get<std::string>(name, otherwise); }
  // The first choice is the default.
  std::string choice(const std::string& name, std::initializer_list<const char*> choices) {
    std::string chosen = text(name, *choices.begin());
    if (std::find(choices.begin(), choices.end(), chosen) == choices.end())
      throw std::out_of_range("unknown " + name + " " + chosen);
    return chosen;
  }
  int64_t positive(const std::string& name, int64_t most = kLongestEdge) {
    return number((*this)[name], name, 1, most);
  }
  int64_t optional(const std::string& name, int64_t most = kLongestEdge) {
    return has(name) ? positive(name, most) : 0;
  }
  void finish(std::initializer_list<const char*> unused = {}) {
    seen_.insert(unused.begin(), unused.end());
    for (const auto& field : value_.items())
      if (!seen_.count(field.key())) throw std::out_of_range("unknown field " + field.key());
  }

 private:
  const json& value_;
  std::set<std::string> seen_;
};

Geometry parse_geometry(const json& value, bool nested = false);

FixedSize parse_fixed(Record& record) {
  FixedSize rule{};
  if (record["resize"].is_array())
    rule.size = size_of(record["resize"], "resize");
  else
    rule.shorter_edge = record.positive("resize");
  if (record.has("square_fill")) rule.square_fill = record["square_fill"].get<Colour>();
  rule.even_crop = record.get("even_crop", false);
  rule.tall_first = record.get("tall_first", false);
  return rule;
}

BestFit parse_best_fit(Record& record, const Geometry& geometry) {
  BestFit rule{{}, record.optional("most_tiles"), {}};
  for (const json& canvas : record["canvases"]) {
    const Size size = rule.canvases.emplace_back(size_of(canvas, "canvases"));
    if (size.width % geometry.tile.width || size.height % geometry.tile.height)
      throw std::out_of_range("a canvas is not whole tiles");
  }
  if (rule.canvases.empty()) throw std::out_of_range("there are no canvases");
  if (record.has("several")) rule.several = std::get<FixedSize>(parse_geometry(record["several"], true).rule);
  return rule;
}

Geometry parse_geometry(const json& value, bool nested) {
  Record record(value);
  const std::string filter = record.choice("filter", {"bicubic", "bilinear", "lanczos"});
  Geometry geometry{size_of(record["tile"], "tile"),
                    filter == "bicubic"    ? Filter::bicubic
                    : filter == "bilinear" ? Filter::bilinear
                                           : Filter::lanczos,
                    {}};
  const std::string rule = record["rule"].get<std::string>();
  if (rule == "fixed" || nested) {
    geometry.rule = parse_fixed(record);
  } else if (rule == "tiles") {
    geometry.rule = Tiles{record.optional("longest_edge"), record.positive("edge_limit"), record["split"].get<bool>()};
  } else if (rule == "closest_ratio") {
    geometry.rule = ClosestRatio{record.positive("fewest", kMostTiles), record.positive("most", kMostTiles)};
  } else if (rule == "best_fit") {
    geometry.rule = parse_best_fit(record, geometry);
  } else if (rule == "area") {
    geometry.rule = Area{record.positive("least", kMostPixels), record.positive("most", kMostPixels),
                         record.positive("ratio_limit"), record.optional("window", kMostTiles)};
    record.has("merge");
  } else if (rule == "box") {
    geometry.rule = Box{size_of(record["box"], "box")};
  } else if (rule == "filled") {
    geometry.rule = Filled{record.positive("cells")};
    record.has("budgets");
  } else if (rule == "quarters") {
    geometry.rule =
        Quarters{record.positive("shortest_edge"), record.positive("longest_edge"), record["split"].get<bool>()};
  } else {
    throw std::out_of_range("unknown geometry rule " + rule);
  }
  record.finish();
  return geometry;
}

Layout parse_layout(const json& value) {
  Record record(value);
  Layout layout;
  layout.single = record.text("single", "{rows}");
  if (record.has("tile")) layout.tile = record.text("tile");
  layout.row_end = record.text("row_end");
  layout.overview = record.text("overview", "{rows}");
  layout.line_break = record.text("line_break");
  layout.fence = record.text("fence");
  layout.spacing = record.choice("spacing", {"kept", "after_fence", "trimmed"});
  layout.start = record.text("start");
  layout.after_images = record.text("after_images");
  layout.end = record.text("end");
  layout.place = record.choice("place", {"marker", "front", "cross_attention"});
  layout.positions = record.choice("positions", {"flat", "mrope"});
  layout.attention = record.choice("attention", {"causal", "images", "prompt"});
  if (record.has("first_position"))
    layout.first_position = number(record["first_position"], "first_position", 0, kLongestEdge);
  record.finish();
  return layout;
}

Text parse_text(const json& value) {
  Record record(value);
  Text text;
  text.tokenizer = record["tokenizer"].get<std::string>();
  text.placeholder = record["placeholder"].get<std::string>();
  text.marker = record.text("marker", text.placeholder.c_str());
  if (text.marker.empty()) throw std::out_of_range("the placeholder is empty");
  text.placeholder_id = number(record["placeholder_id"], "placeholder_id", -kMostPixels, kMostPixels);
  text.embedding_scale = record.get("embedding_scale", 1.0f);
  text.layout = parse_layout(record["layout"]);
  if (record.has("special_tokens")) text.first_token = record["special_tokens"].value("bos_token", "");
  record.finish({"pad_id", "chat_template"});
  return text;
}

Limit parse_limit(const json& value) {
  Record record(value);
  const std::string name = record["metric"].get<std::string>();
  const auto found = std::find(kMetricNames.begin(), kMetricNames.end(), name);
  if (found == kMetricNames.end()) throw std::out_of_range("unknown metric " + name);
  const Limit limit{Metric(found - kMetricNames.begin()), record["bound"].get<double>(), record.get("at_least", false)};
  record.finish();
  return limit;
}

// What bundles of formats 1 and 2 were held to, and do not record.
std::vector<Limit> earlier_limits(const std::string& precision) {
  if (precision == "fp32") return {{relative_error, 1e-4, false}};
  if (precision == "int8" || precision == "fp8")
    return {{mean_cosine, 0.99, true}, {worst_cosine, 0.90, true}, {norm_error, 0.03, false}};
  return {{mean_cosine, 0.9995, true}, {worst_cosine, 0.99, true}, {norm_error, 0.01, false}};
}

Variant parse_variant(const std::string& precision, const json& value, int64_t version) {
  Variant variant{value.at("runtime_graph").get<std::string>(), value.at("weights").get<std::string>(), {}};
  if (version < 3)
    variant.limits = earlier_limits(precision);
  else
    for (const json& limit : value.at("limits")) variant.limits.push_back(parse_limit(limit));
  if (variant.limits.empty()) throw std::out_of_range("a variant has no limits");
  return variant;
}

Engine parse_engine(const json& value) {
  auto text = [&](const char* name) { return value.at(name).get<std::string>(); };
  Engine engine{text("file"), text("precision"), text("library"), text("version"), text("target"), {}};
  for (const json& profile : value.at("profiles")) {
    Shape& largest = engine.largest.emplace_back();
    for (const json& length : profile.at("largest")) largest.push_back(number(length, "largest", 1, kMostPixels));
  }
  return engine;
}

}  // namespace

Manifest parse_manifest(const std::string& source) {
  // Copying or printing a value recurses, so depth is bounded as it is read.
  const json value = json::parse(source, [](int depth, json::parse_event_t, json&) {
    return depth < 32 ? true : throw std::out_of_range("it is nested too deeply");
  });
  Record record(value);
  if (record["format"] != "visionbridge-bundle")
    fail(VB_BAD_BUNDLE, "This is not a bundle: its bundle.json is another program's.");
  const int64_t version = record.positive("format_version");
  if (version > kFormatVersion)
    fail(VB_NEWER_FORMAT, "The bundle has format version ", version, ", and this visionbridge reads up to ",
         kFormatVersion, ". Upgrade visionbridge.");
  if (!record.has("geometry")) fail(VB_UNAVAILABLE, "This bundle is a projector alone, and takes no images.");

  Manifest manifest{};
  manifest.hidden_size = record.positive("hidden_size");
  if (record.has("deepstack")) manifest.deepstack = number(record["deepstack"], "deepstack", 0, 64);
  manifest.input = record["inputs"].at(0).at("name").get<std::string>();
  manifest.output = record["output"].at("name").get<std::string>();
  if (const json& rows = record["output"].at("shape").at(1); !rows.is_string())
    manifest.rows_per_item = number(rows, "the output's rows", 1, kLongestEdge);
  if (record.has("instruction")) manifest.longest_instruction = Record(record["instruction"]).positive("longest");
  manifest.probes = record["probes"].get<std::string>();
  manifest.geometry = parse_geometry(record["geometry"]);
  if (record.has("text")) manifest.text = parse_text(record["text"]);
  for (const auto& item : record["variants"].items())
    manifest.variants[item.key()] = parse_variant(item.key(), item.value(), version);
  if (record.has("engines"))
    for (const json& engine : record["engines"]) manifest.engines.push_back(parse_engine(engine));
  for (const auto& item : record["files"].items()) {
    if (item.key().empty() || item.key()[0] == '.' || item.key().find_first_of("/\\:") != std::string::npos)
      throw std::out_of_range("the file name " + item.key() + " points outside the bundle");
    manifest.files[item.key()] = {item.value().at("size").get<uint64_t>(),
                                  item.value().at("sha256").get<std::string>()};
  }
  record.finish({"producer", "source", "tower", "spatial", "taps", "parity"});
  return manifest;
}

}  // namespace vb
