#include "bundle/video.hpp"

#include "bundle/manifest.hpp"
#include "error.hpp"
#include "strings.hpp"

namespace vb {
namespace {

double rate_of(const Json& value) {
  if (value.number() <= 0 || value.number() > 1000) invalid(value.path() + " must be above 0, and up to 1000");
  return value.number();
}

std::string nonempty_text(const Json& value) {
  if (value.text().empty()) invalid(value.path() + " is empty");
  return value.text();
}

// This runtime takes every frame that it is given. It checks these so that a bundle which opens here opens in Python.
void check_sampling(Record sampling) {
  const std::string spacing = sampling["spacing"].one_of(
      {"starts", "steps", "centres", "rounded", "truncated", "ticks", "whole_seconds", "whole_ticks", "tenths"});
  const int64_t most = sampling["most"].positive(kMostFrames);
  if (const auto fewest = sampling.optional("fewest"); fewest && fewest->positive(kMostFrames) > most)
    invalid("the video's fewest frames are more than its most");
  if (const auto fps = sampling.nullable("fps"))
    rate_of(*fps);
  else if (spacing == "ticks" || spacing == "whole_seconds" || spacing == "whole_ticks" || spacing == "tenths")
    invalid("the video's spacing needs an fps");
  for (const Json& entry : sampling.list("short_fps")) {
    const std::vector<Json> pair = entry.list(2, 2);
    pair[0].positive(kLargestInt32);
    rate_of(pair[1]);
  }
  if (const auto multiple = sampling.optional("multiple")) multiple->positive(kLargestCount);
  if (const auto margin = sampling.optional("margin"); margin && (margin->number() < 0 || margin->number() > 60))
    invalid(margin->path() + " must be from 0 to 60");
  sampling.finish();
}

void check_layout(const VideoLayout& layout, const Manifest& manifest) {
  const Text& text = manifest.text;
  if (layout.frames != manifest.geometry->frames_in_item() ||
      layout.newlines != manifest.geometry->newline_embeddings())
    invalid("the video's layout does not have the geometry's frames or newline");
  if (occurrences(layout.item, "{rows}") != 1) invalid("the video's item must hold {rows} once");
  if (layout.as_image != text.layout.uneven)
    invalid("the video's as_image must be set exactly if the layout is uneven");
  if (occurrences(layout.marker, text.marker) || occurrences(text.marker, layout.marker))
    invalid("neither the video's marker nor the image's may hold the other");
  if (!layout.wrapper.empty() && occurrences(layout.wrapper, layout.marker) != 1)
    invalid("the video's wrapper must hold its marker once");
  if ((layout.placeholder == text.placeholder) != (layout.placeholder_id == text.placeholder_id))
    invalid("the video must share both the image's placeholder and its id, or neither");
  if (text.layout.place != "marker" || manifest.longest_instruction)
    invalid("video needs a model whose embeddings go at a marker, and that reads no question");
}

}  // namespace

VideoLayout parse_video_layout(const Json& value, const Manifest& manifest) {
  Record record(value);
  VideoLayout layout;
  layout.marker = nonempty_text(record["marker"]);
  layout.placeholder = nonempty_text(record["placeholder"]);
  layout.placeholder_id = record["placeholder_id"].integer(-kLargestInt32, kLargestInt32);
  if (const auto frames = record.optional("frames")) layout.frames = frames->positive(2);
  layout.start = record.text("start", "");
  layout.item = record.text("item", "{rows}");
  layout.separator = record.text("separator", "");
  layout.end = record.text("end", "");
  layout.newlines = occurrences(layout.end, "{row}");
  layout.as_image = record.flag("as_image", false);
  layout.wrapper = record.text("wrapper", "");
  layout.time = record.one_of("time", {"items", "seconds", "separate"});
  if (const auto rate = record.optional("positions_per_second")) layout.positions_per_second = rate_of(*rate);
  layout.seconds_first = record.flag("seconds_first", false);
  if (const auto name = record.nullable("chat_template")) layout.chat_template = listed_file(*name, manifest.files);
  record.finish();
  check_layout(layout, manifest);
  return layout;
}

VideoSettings parse_video_settings(const Json& value, const Manifest& manifest) {
  Record record(value);
  VideoSettings video;
  check_sampling(Record(record["sampling"]));
  std::unique_ptr<Rule> rule = parse_rule(record["geometry"]);
  if (const auto side = record.nullable("pooled_side")) video.pooled_side = side->positive(kLargestCount);
  if (const auto most = record.nullable("most_tokens")) video.most_tokens = most->positive(kLargestInt32);
  record.finish();

  if (rule->graph_inputs() != manifest.geometry->graph_inputs())
    invalid("the video's geometry does not give the graph's inputs");
  if (rule->is_lined() || manifest.geometry->is_lined()) invalid("video cannot go with a lined rule");
  const bool views = rule->has_views() && manifest.geometry->has_views() && !manifest.geometry->newline_embeddings();
  if (!rule->gives_one_item() && !views) invalid("the video's geometry must give one item for a frame");
  rule->accept_output(manifest.embeddings_per_item);
  if (video.pooled_side) {
    const int64_t places = manifest.embeddings_per_item - manifest.geometry->newline_embeddings();
    const auto side = int64_t(std::sqrt(double(places)));
    if (rule->is_native() || side * side != places || video.pooled_side > side)
      invalid("the video's pooled_side needs tiles whose embeddings are a square at least as large");
  }
  video.geometry = std::move(rule);
  return video;
}

void require_video(const Manifest& manifest) {
  if (manifest.video) return;
  fail(VB_UNAVAILABLE, "This bundle takes no video. ",
       manifest.no_video.empty() ? "If its model does, export it again: this bundle is from before video."
                                 : manifest.no_video);
}

}  // namespace vb
