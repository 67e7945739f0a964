// Does what a JSON file of requests asks, and writes the answers, for the Python tests to judge.
//   visionbridge-driver REQUESTS.json ANSWERS.json
#include <fstream>
#include <future>
#include <list>
#include <nlohmann/json.hpp>
#include <sstream>
#include <visionbridge/visionbridge.hpp>

namespace {

using nlohmann::json;
using visionbridge::check;
using visionbridge::Encoder;
using visionbridge::Media;

json of(const vb_shape& shape) { return {shape.tokens, shape.grid_rows, shape.grid_columns}; }

json attempt(const std::function<json()>& work) {
  try {
    return work();
  } catch (const visionbridge::Error& error) {
    return {{"status", error.status}, {"message", error.what()}};
  }
}

template <class T>
void dump(const std::string& path, const T* values, size_t count) {
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(values), count * sizeof(T));
}

// Exactly as large as they need be, so that a read past the end is seen.
struct Images {
  explicit Images(const json& request) : instruction(request.value("instruction", std::vector<int32_t>{})) {
    for (const json& entry : request.at("images")) {
      std::ifstream stream(entry.at("path").get<std::string>(), std::ios::binary);
      auto& data = files.emplace_back(std::istreambuf_iterator<char>(stream), std::istreambuf_iterator<char>());
      data.shrink_to_fit();
      list.push_back({data.data(), data.size(), entry.value("width", size_t{0}), entry.value("height", size_t{0}),
                      entry.value("stride", size_t{0})});
    }
    options = {request.value("together", false), instruction.data(), instruction.size()};
  }
  std::vector<int32_t> instruction;
  std::vector<std::vector<char>> files;
  std::vector<vb_image> list;
  vb_prepare_options options{};
};

template <class Features>
json stitched(const Encoder& encoder, const json& request, const Features& features, const std::string& out) {
  const auto ids = request.at("ids").get<std::vector<int64_t>>();
  const size_t values = ids.size() * encoder.info().hidden_size;
  std::vector<float> embeddings(values, 7);
  visionbridge::Extras extras;
  const vb_shape* image_shapes = nullptr;
  std::vector<vb_media_shape> media_shapes;
  if constexpr (std::is_same_v<Features, visionbridge::Features>) {
    extras = encoder.stitch(ids, features, embeddings.data(), values);
    image_shapes = features.shapes.data();
  } else {
    extras = encoder.stitch_media(ids, features, embeddings.data(), values);
    for (const visionbridge::MediaShape& shape : features.shapes) media_shapes.push_back(shape.get());
  }
  dump(out + ".embeddings", embeddings.data(), values);
  dump(out + ".deepstack", extras.deepstack.data(), extras.deepstack.size());

  visionbridge::Extras spare = extras;
  std::vector<uint16_t> halves(values);
  vb_stitch_arguments arguments{ids.data(),
                                ids.size(),
                                image_shapes,
                                features.shapes.size(),
                                features.rows.data(),
                                features.rows.size(),
                                VB_FLOAT16,
                                halves.data(),
                                values,
                                spare.deepstack.data(),
                                spare.deepstack.size(),
                                spare.positions.data(),
                                spare.positions.size(),
                                spare.token_types.data(),
                                spare.token_types.size()};
  const auto stitch = [&] {
    return image_shapes ? vb_stitch(encoder.get(), &arguments)
                        : vb_stitch_media(encoder.get(), &arguments, media_shapes.data());
  };
  for (const auto& [dtype, name] : {std::pair(VB_FLOAT16, ".float16"), std::pair(VB_BFLOAT16, ".bfloat16")}) {
    arguments.dtype = dtype;
    check(stitch());
    dump(out + name, halves.data(), values);
  }
  json statuses;
  for (size_t* size :
       {&arguments.rows_size, &arguments.embeddings_capacity, &arguments.positions_capacity, &arguments.count}) {
    --*size;
    statuses.push_back(stitch());
    ++*size;
  }
  return {{"positions", extras.positions}, {"token_types", extras.token_types}, {"one short", statuses}};
}

json encode(const Encoder& encoder, const json& request) {
  const Images images(request);
  const std::string out = request.at("out");
  const visionbridge::Batch batch = encoder.prepare(images.list, images.options);
  json answer{{"shapes", json::array()}};
  for (size_t index = 0; index < images.list.size(); ++index) {
    const uint8_t* pixels = nullptr;
    size_t size = 0;
    check(vb_batch_pixels(batch.get(), index, &pixels, &size));
    dump(out + ".pixels" + std::to_string(index), pixels, size);
    answer["shapes"].push_back(of(batch.shapes()[index]));
  }
  visionbridge::Features features{batch.shapes(), std::vector<float>(batch.values())};
  encoder.encode(batch, features.rows.data(), features.rows.size());
  dump(out + ".rows", features.rows.data(), features.rows.size());
  if (batch.values())
    answer["one short"] = vb_encode(encoder.get(), batch.get(), features.rows.data(), batch.values() - 1);
  answer["on device"] = vb_encode_device(encoder.get(), batch.get(), features.rows.data(), batch.values(), nullptr);
  if (request.contains("prompt")) {
    answer["expanded"] = encoder.expand_prompt(request["prompt"], features.shapes);
    answer["needs_special_tokens"] = encoder.needs_special_tokens(answer["expanded"]);
    answer["stitched"] = stitched(encoder, request, features, out);
  }
  return answer;
}

json encode_media(const Encoder& encoder, const json& request) {
  std::list<Images> pictures;
  std::vector<Media> media;
  for (const json& entry : request.at("media")) {
    const std::vector<vb_image>& list = pictures.emplace_back(entry).list;
    media.push_back(entry.contains("timestamps") ? Media::video(list, entry["timestamps"]) : Media::image(list.at(0)));
  }
  const std::string out = request.at("out");
  const vb_prepare_options options{request.value("together", false), nullptr, 0};
  visionbridge::MediaFeatures features = encoder.encode_media(media, options);
  dump(out + ".rows", features.rows.data(), features.rows.size());
  json answer{{"on device", vb_encode_device(encoder.get(), encoder.prepare_media(media, options).get(),
                                             features.rows.data(), features.rows.size(), nullptr)}};
  for (const visionbridge::MediaShape& one : features.shapes) answer["shapes"].push_back(of(one.shape));
  if (request.contains("prompt")) {
    answer["expanded"] = encoder.expand_prompt_media(request["prompt"], features.shapes);
    answer["needs_special_tokens"] = encoder.needs_special_tokens(answer["expanded"]);
    answer["stitched"] = stitched(encoder, request, features, out);
  }
  return answer;
}

// How many results, of each image on each of eight threads, differ from the serial one.
json race(const Encoder& encoder, const json& request) {
  const Images images(request);
  std::vector<std::vector<float>> serial;
  for (const vb_image& image : images.list) serial.push_back(encoder.encode({image}, images.options).rows);
  std::vector<std::future<int>> threads;
  for (size_t thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      int different = 0;
      for (size_t step = 0; step < serial.size(); ++step) {
        const size_t index = (step + thread) % serial.size();
        different += encoder.encode({images.list[index]}, images.options).rows != serial[index];
      }
      return different;
    }));
  }
  int different = 0;
  for (auto& thread : threads) different += thread.get();
  return {{"different", different}, {"compared", 8 * serial.size()}};
}

json session(const json& request) {
  const std::string backend = request.value("backend", "cpu"), precision = request.value("precision", "auto");
  const Encoder encoder(request.at("bundle"), {backend.c_str(), precision.c_str(), 0, 0});
  const vb_info& info = encoder.info();
  json answer{{"backend", info.backend},
              {"passed_over", info.passed_over},
              {"add_special_tokens", bool(info.add_special_tokens)}};
  for (const json& size : request.value("sizes", json::array())) {
    answer["sizes"].push_back(attempt([&] {
      const vb_shape shape = encoder.count_tokens(size.at(0), size.at(1));
      return json{{"shape", of(shape)}, {"text", encoder.placeholder_text(shape)}};
    }));
  }
  answer["video"] = attempt([&] {
    const vb_video_info video = encoder.video_info();
    return json{video.marker, video.placeholder_id, video.chat_template};
  });
  for (const json& clip : request.value("clips", json::array())) {
    answer["clips"].push_back(attempt([&] {
      const std::vector<double> times = clip.at("timestamps");
      const vb_shape shape = encoder.count_video_tokens(clip.at("size").at(0), clip.at("size").at(1), times.size());
      return json{{"tokens", shape.tokens}, {"text", encoder.placeholder_text_media({shape, times})}};
    }));
  }
  for (const json& one : request.value("encode", json::array()))
    answer["encode"].push_back(
        attempt([&] { return one.contains("media") ? encode_media(encoder, one) : encode(encoder, one); }));
  if (request.contains("race")) answer["race"] = race(encoder, request["race"]);
  return answer;
}

}  // namespace

// ONNX Runtime never frees 32 bytes of its account of the processor.
extern "C" const char* __lsan_default_suppressions() { return "leak:cpuinfo_x86_linux_init"; }

int main(int, char** words) {
  json answers = json::array();
  for (const json& request : json::parse(std::ifstream(words[1])))
    answers.push_back(attempt([&] { return session(request); }));
  std::ofstream(words[2]) << answers.dump(-1, ' ', false, json::error_handler_t::replace);
}
