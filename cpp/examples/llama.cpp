// Feeds a bundle's embeddings to llama.cpp's C API, and prints the greedy answer.
//   visionbridge-llama BUNDLE MODEL.gguf IMAGE PROMPT
// PROMPT is as the model's chat template gives it, with one marker for the image.
#include <llama.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <sstream>
#include <visionbridge/visionbridge.hpp>

namespace {

constexpr int kLongestAnswer = 32;

template <class T>
std::unique_ptr<T, void (*)(T*)> own(T* pointer, void (*release)(T*), const char* what) {
  if (!pointer) throw std::runtime_error(std::string("llama.cpp cannot make ") + what + ".");
  return {pointer, release};
}

void evaluate(llama_context* context, const llama_batch& batch) {
  if (llama_decode(context, batch)) throw std::runtime_error("llama.cpp failed on a batch.");
}

void answer(const char* bundle, const char* model_file, const char* image_file, const char* prompt) {
  const visionbridge::Encoder encoder(bundle);
  const vb_info& info = encoder.info();
  if (info.position_axes != 1 || info.deepstack || std::string(info.attention) != "causal" ||
      std::string(info.place) != "marker")
    throw std::runtime_error(
        "This example gives flat positions and causal attention, which would be wrong for this model.");
  std::ostringstream file;
  file << std::ifstream(image_file, std::ios::binary).rdbuf();
  visionbridge::Features features = encoder.encode({visionbridge::file_bytes(file.str())});
  const std::string text = encoder.expand_prompt(prompt, features.shapes);

  const auto model =
      own(llama_model_load_from_file(model_file, llama_model_default_params()), llama_model_free, "the model");
  if (size_t(llama_model_n_embd(model.get())) != info.hidden_size)
    throw std::runtime_error("The LLM is of another width.");
  const llama_vocab* vocabulary = llama_model_get_vocab(model.get());
  std::vector<llama_token> ids(text.size() + 8);
  ids.resize(std::max(llama_tokenize(vocabulary, text.data(), int(text.size()), ids.data(), int(ids.size()),
                                     encoder.needs_special_tokens(text), true),
                      0));
  auto is_row = [&](llama_token id) { return id == info.placeholder_id; };
  if (size_t(std::count_if(ids.begin(), ids.end(), is_row)) != features.shapes[0].tokens || is_row(ids.back()))
    throw std::runtime_error("The LLM's tokenizer is not the bundle's, or the prompt does not end in text.");
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = uint32_t(ids.size()) + kLongestAnswer;
  const auto context = own(llama_init_from_model(model.get(), settings), llama_free, "a context");

  // llama.cpp looks text up itself, so runs of ids and runs of embeddings take turns.
  float* rows = features.rows.data();
  for (auto begin = ids.begin(); begin != ids.end();) {
    const auto end = std::find_if(begin, ids.end(), [&](llama_token id) { return is_row(id) != is_row(*begin); });
    llama_batch batch = llama_batch_get_one(&*begin, int(end - begin));
    if (is_row(*begin)) {
      batch.token = nullptr;
      batch.embd = rows;
      rows += batch.n_tokens * info.hidden_size;
    }
    evaluate(context.get(), batch);
    begin = end;
  }
  const auto sampler = own(llama_sampler_init_greedy(), llama_sampler_free, "a sampler");
  for (int step = 0; step < kLongestAnswer; ++step) {
    llama_token id = llama_sampler_sample(sampler.get(), context.get(), -1);
    if (llama_vocab_is_eog(vocabulary, id)) break;
    char piece[256];
    std::cout.write(piece, std::max(llama_token_to_piece(vocabulary, id, piece, sizeof piece, 0, false), 0)).flush();
    evaluate(context.get(), llama_batch_get_one(&id, 1));
  }
  std::cout << "\n";
}

}  // namespace

int main(int count, char** words) {
  if (count != 5) return std::cerr << "Usage: visionbridge-llama BUNDLE MODEL.gguf IMAGE PROMPT\n", 2;
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) { std::cerr << (level == GGML_LOG_LEVEL_ERROR ? text : ""); },
      nullptr);
  llama_backend_init();
  try {
    answer(words[1], words[2], words[3], words[4]);
  } catch (const std::exception& error) {
    return std::cerr << "Error: " << error.what() << "\n", 2;
  }
}
