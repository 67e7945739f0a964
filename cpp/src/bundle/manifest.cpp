#include "bundle/manifest.hpp"

#include <cfloat>
#include <cmath>

#include "bundle/limits.hpp"
#include "error.hpp"

namespace vb {
namespace {

constexpr int64_t kFormatVersion = 3, kMostDeepstackLayers = 64;
const std::vector<const char*> kPrecisions{"fp32", "fp16", "bf16", "int8", "fp8"};

using Files = std::map<std::string, File>;

// Names have only letters, digits and "._-", so that a manifest cannot point outside its bundle.
Files parse_files(const std::map<std::string, Json>& listed) {
  const std::string first = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
  Files files;
  for (const auto& [name, value] : listed) {
    if (name.find_first_of(first) != 0 || name.find_first_not_of(first + "._-") != std::string::npos)
      invalid("files has '" + name + "', which is not a plain name and could point outside the bundle");
    Record record(value);
    files[name] = {uint64_t(record["size"].integer(0, kLargestCeiling)), record["sha256"].text()};
    record.finish();
  }
  return files;
}

std::string nullable_text(Record& record, const std::string& name) {
  const auto value = record.nullable(name);
  return value ? value->text() : "";
}

Tensor parse_tensor(const Json& value) {
  Record record(value);
  Tensor tensor{record["name"].text(), record["dtype"].one_of({"uint8", "int32", "float32"}), {}};
  for (const Json& axis : record["shape"].list()) {
    if (axis.is_text())
      tensor.shape.emplace_back(axis.text());
    else
      tensor.shape.emplace_back(axis.positive(kLargestInt32));
  }
  record.finish();
  return tensor;
}

Layout parse_layout(const Json& value) {
  Record record(value);
  Layout layout;
  layout.single = record.text("single", "{rows}");
  if (const auto tile = record.nullable("tile")) layout.tile = tile->text();
  layout.grid_start = record.text("grid_start", "");
  layout.tile_separator = record.text("tile_separator", "");
  layout.row_end = record.text("row_end", "");
  layout.overview = record.text("overview", "{rows}");
  layout.row_separator = record.text("row_separator", "");
  layout.overview_first = record.flag("overview_first", false);
  layout.uneven = record.flag("uneven", false);
  layout.label = record.text("label", "");
  layout.line_break = record.text("line_break", "");
  layout.fence = record.text("fence", "");
  layout.spacing = record.one_of("spacing", {"kept", "after_fence", "trimmed", "one_line"});
  layout.start = record.text("start", "");
  layout.after_images = record.text("after_images", "");
  layout.end = record.text("end", "");
  layout.place = record.one_of("place", {"marker", "front", "cross_attention"});
  layout.positions = record.one_of("positions", {"flat", "mrope", "xdrope"});
  layout.attention = record.one_of("attention", {"causal", "images", "prompt"});
  if (const auto first = record.optional("first_position")) layout.first_position = first->integer(0, kLargestLength);
  record.finish();

  const auto has_placeholders = [](const std::string& text) { return text.find("{rows}") != std::string::npos; };
  const bool tiles_have_them = !layout.tile || (has_placeholders(*layout.tile) && has_placeholders(layout.overview));
  if (layout.place == "marker" && !(has_placeholders(layout.single) && tiles_have_them))
    invalid("the layout's single, tile and overview must each hold {rows}");
  if (layout.spacing == "after_fence" && layout.fence.empty()) invalid("the spacing after_fence needs a fence");
  return layout;
}

EndToken parse_end_token(const Json& value, const Manifest& manifest) {
  Record record(value);
  const Text& text = manifest.text;
  EndToken token{record["id"].integer(-kLargestInt32, kLargestInt32), {}};
  for (const Json& number : record["embedding"].list()) {
    if (std::abs(number.number()) > FLT_MAX) invalid("text.end_token.embedding must hold float32 values");
    token.embedding.push_back(float(number.number()));
  }
  record.finish();
  if (int64_t(token.embedding.size()) != manifest.hidden_size)
    invalid("the end_token's embedding must have hidden_size values");
  if (token.id == text.placeholder_id || (text.video && token.id == text.video->placeholder_id) ||
      text.layout.place != "marker")
    invalid("the end_token cannot be a placeholder, and needs embeddings that go at a marker");
  return token;
}

void read_text(const Json& value, Manifest& manifest) {
  Record record(value);
  const Files& files = manifest.files;
  Text& text = manifest.text;
  text.tokenizer = listed_file(record["tokenizer"], files);
  text.placeholder = record["placeholder"].text();
  if (text.placeholder.empty()) invalid("the placeholder is empty");
  text.marker = nullable_text(record, "marker");
  if (text.marker.empty()) text.marker = text.placeholder;
  text.placeholder_id = record["placeholder_id"].integer(-kLargestInt32, kLargestInt32);
  record["pad_id"].integer(-kLargestInt32, kLargestInt32);
  if (const auto scale = record.optional("embedding_scale")) {
    if (scale->number() <= 0 || scale->number() > FLT_MAX) invalid("text.embedding_scale must be a positive float32");
    text.embedding_scale = float(scale->number());
  }
  text.layout = parse_layout(record["layout"]);
  if (const auto name = record.nullable("chat_template")) listed_file(*name, files);
  for (const auto& [role, token] : record.fields("special_tokens"))
    if (const std::string spelling = token.text(); role == "bos_token") text.first_token = spelling;
  if (const auto video = record.nullable("video")) text.video = parse_video_layout(*video, manifest);
  if (const auto token = record.nullable("end_token")) text.end_token = parse_end_token(*token, manifest);
  record.finish();
}

Limit parse_limit(const Json& value) {
  Record record(value);
  const std::string name = record["metric"].one_of({kMetricNames.begin(), kMetricNames.end()});
  const auto metric = Metric(std::find(kMetricNames.begin(), kMetricNames.end(), name) - kMetricNames.begin());
  const Limit limit{metric, record["bound"].number(), record.flag("at_least", false)};
  record.finish();
  return limit;
}

// The limits that a variant of format 1 or 2 was held to, and does not record.
std::vector<Json> earlier_limits(const std::string& precision) {
  Record file(Json::parse(kLimitsJson));
  const std::string gate = precision + " rows";
  const auto changed = Record(file["before_format_3"]).optional(gate);
  const std::string set = (changed ? *changed : Record(file["gates"])[gate]).text();
  return Record(file["sets"])[set].list();
}

Variant parse_variant(const std::string& precision, const Json& value, int64_t version, const Files& files) {
  if (std::find(kPrecisions.begin(), kPrecisions.end(), precision) == kPrecisions.end())
    invalid("unknown precision " + precision + " in variants");
  Record record(value);
  listed_file(record["graph"], files);
  Variant variant{listed_file(record["runtime_graph"], files), listed_file(record["weights"], files), {}};
  if (const auto quantization = record.nullable("quantization")) {
    Record summary(*quantization);
    summary["linear_share"].number();
    for (const char* name : {"layers", "float_layers", "rotations"}) summary[name].integer(INT64_MIN, INT64_MAX);
    summary.finish();
  }
  for (const Json& limit : record.list("limits")) variant.limits.push_back(parse_limit(limit));
  record.finish();
  if (version < 3) {
    variant.limits.clear();
    for (const Json& limit : earlier_limits(precision)) variant.limits.push_back(parse_limit(limit));
  }
  if (variant.limits.empty()) invalid("a variant has no limits");
  return variant;
}

constexpr char kWrongAxes[] = "a profile's shapes must have as many axes as their input";

// Returns its largest shape.
Shape parse_profile(const Json& value) {
  Record record(value);
  const auto shape = [&](const char* name) {
    Shape lengths;
    for (const Json& length : record[name].list(1)) lengths.push_back(length.positive(kLargestInt32));
    return lengths;
  };
  const Shape smallest = shape("smallest"), usual = shape("usual"), largest = shape("largest");
  if (smallest.size() != largest.size() || usual.size() != largest.size()) invalid(kWrongAxes);
  for (const auto& [name, table] : record.fields("tables")) parse_profile(table);
  if (const auto memory = record.nullable("memory")) memory->integer(0, kLargestCeiling);
  record.finish();
  return largest;
}

Engine parse_engine(const Json& value, size_t axes, const Files& files) {
  Record record(value);
  Engine engine{listed_file(record["file"], files),
                record["precision"].one_of(kPrecisions),
                record["library"].one_of({"tensorrt", "tensorrt_rtx"}),
                record["version"].text(),
                record["target"].text(),
                {}};
  for (const Json& profile : record["profiles"].list(1)) {
    if (engine.largest.emplace_back(parse_profile(profile)).size() != axes) invalid(kWrongAxes);
  }
  nullable_text(record, "proven_on");
  record.flag("fused_attention", true);
  record.finish();
  return engine;
}

// This runtime has no use for the fields that the next four functions read. It checks them so that a bundle which opens
// here opens in Python too.
void check_origin(Record& origin) {
  origin["kind"].one_of({"hub", "folder", "file", "memory"});
  origin["name"].text();
  nullable_text(origin, "revision");
  origin.finish();
}

void check_source(Record source) {
  source["family"].text();
  for (const Json& module : source.list("tower_modules")) module.text();
  source.fields("processor_overrides");
  source.fields("settings");
  for (const auto& [name, part] : source.fields("parts")) {
    Record origin(part);
    check_origin(origin);
  }
  check_origin(source);
}

void check_layer_probe(Record probe) {
  probe["module"].text();
  probe["side"].one_of({"input", "output"});
  probe["value"].text();
  probe.finish();
}

void check_gate_result(Record result) {
  result["gate"].text();
  for (const auto& [name, value] : result["metrics"].fields()) value.number();
  for (const Json& failure : result.list("failures")) failure.text();
  result.flag("simulated", false);
  for (const Json& value : result.list("limits")) {
    Record limit(value);
    limit["metric"].text();
    limit["bound"].number();
    limit.flag("at_least", false);
    limit.finish();
  }
  result.finish();
}

// The fields that must agree with the geometry rule.
void check_against_rule(const Manifest& manifest) {
  std::vector<Tensor> expected = manifest.geometry->graph_inputs();
  if (manifest.longest_instruction) expected.push_back({"instruction", "int32", {"length"}});
  if (manifest.inputs != expected) invalid("the inputs are not those that the geometry and any instruction give");
  const Layout& layout = manifest.text.layout;
  const bool has_views = manifest.geometry->has_views();
  if (has_views && (manifest.deepstack || layout.positions == "mrope" || !layout.line_break.empty()))
    invalid("deepstack, mrope and line_break need a rule that makes one picture");
  const bool is_lined = manifest.geometry->is_lined();
  if (is_lined && (manifest.deepstack || layout.positions == "mrope" || !layout.line_break.empty() || layout.tile))
    invalid("deepstack, mrope, line_break and tile cannot go with a lined rule");
  if (layout.positions == "xdrope" && !is_lined) invalid("xdrope needs a lined rule");
  if (layout.tile && layout.uneven != has_views)
    invalid("the layout's tiles must be uneven exactly if the rule makes views");
  if (manifest.embeddings_per_item == kDynamic) return;
  if (layout.positions == "mrope" || !layout.line_break.empty())
    invalid("mrope and line_break need an embedding for each merged patch");
  if (manifest.deepstack && (manifest.geometry->is_native() || manifest.geometry->newline_embeddings()))
    invalid("deepstack needs an embedding for each merged patch, or tiles without a newline");
}

}  // namespace

std::string listed_file(const Json& value, const Files& files) {
  const std::string name = value.text();
  if (!files.count(name)) invalid("there is no checksum for " + name + ", which " + value.path() + " names");
  return name;
}

Manifest parse_manifest(const std::string& source) {
  Record record(Json::parse(source));
  if (record["format"].text() != "visionbridge-bundle")
    fail(VB_BAD_BUNDLE, "This is not a bundle: its bundle.json is another program's.");
  const int64_t version = record["format_version"].positive(INT64_MAX);
  if (version > kFormatVersion)
    fail(VB_NEWER_FORMAT, "The bundle has format version ", version, ", and this visionbridge reads up to ",
         kFormatVersion, ". Upgrade visionbridge.");
  const Json geometry = record["geometry"];
  if (geometry.is_null()) fail(VB_UNAVAILABLE, "This bundle is a projector alone, and takes no images.");

  Manifest manifest{};
  const Files& files = manifest.files = parse_files(record.fields("files"));
  manifest.hidden_size = record["hidden_size"].positive();
  if (const auto layers = record.optional("deepstack")) manifest.deepstack = layers->integer(0, kMostDeepstackLayers);
  for (const Json& input : record["inputs"].list(1)) manifest.inputs.push_back(parse_tensor(input));
  const Tensor output = parse_tensor(record["output"]);
  const auto length = [&](size_t axis) {
    const auto* fixed = std::get_if<int64_t>(&output.shape[axis]);
    return fixed ? *fixed : kDynamic;
  };
  if (output.dtype != "float32" || output.shape.size() != 3 || length(1) > kLargestLength ||
      length(2) != manifest.hidden_size)
    invalid("the output must be float32 [batch, embeddings, hidden_size], with up to 65,536 embeddings");
  manifest.output = output.name;
  if (length(1) % (1 + manifest.deepstack))
    invalid("the output must have as many embeddings for each deepstack layer as for the item");
  manifest.embeddings_per_item = length(1) / (1 + manifest.deepstack);
  if (const auto value = record.nullable("instruction")) {
    Record instruction(*value);
    listed_file(instruction["tokenizer"], files);
    manifest.longest_instruction = instruction["longest"].positive(kLargestCeiling);
    instruction.finish();
  }
  std::unique_ptr<Rule> rule = parse_rule(geometry);
  rule->accept_output(manifest.embeddings_per_item);
  manifest.geometry = std::move(rule);
  if (const Json text = record["text"]; !text.is_null()) read_text(text, manifest);
  check_against_rule(manifest);
  if (const auto video = record.nullable("video")) manifest.video = parse_video_settings(*video, manifest);
  if (manifest.video.has_value() != manifest.text.video.has_value())
    invalid("video and text.video must be given together");
  manifest.no_video = nullable_text(record, "no_video");

  for (const auto& [precision, variant] : record["variants"].fields())
    manifest.variants[precision] = parse_variant(precision, variant, version, files);
  if (!manifest.variants.count("fp32")) invalid("there is no fp32 variant");
  for (const Json& engine : record.list("engines"))
    manifest.engines.push_back(parse_engine(engine, manifest.inputs[0].shape.size(), files));
  manifest.probes = listed_file(record["probes"], files);

  record["producer"].text();
  nullable_text(record, "tower");
  record.flag("spatial", true);
  check_source(Record(record["source"]));
  for (const Json& probe : record.list("taps")) check_layer_probe(Record(probe));
  for (const Json& result : record.list("parity")) check_gate_result(Record(result));
  record.finish();
  return manifest;
}

}  // namespace vb
