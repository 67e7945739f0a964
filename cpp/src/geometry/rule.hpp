// What every geometry rule must say about itself. Each rule is one header here, and one line of the table in rules.cpp.
// A rule must round as its twin in src/visionbridge/geometry does, floating-point operation for operation.
#pragma once

#include <algorithm>
#include <cmath>

#include "geometry/plan.hpp"
#include "json.hpp"

namespace vb {

// In place of a number of embeddings for each item: the graph gives one for each merged patch.
constexpr int64_t kDynamic = 0;

// An input or the output of the graph, as the manifest declares it.
struct Tensor {
  std::string name, dtype;
  std::vector<std::variant<int64_t, std::string>> shape;  // a string is a dynamic axis
  bool operator==(const Tensor& other) const {
    return name == other.name && dtype == other.dtype && shape == other.shape;
  }
};

// The values of an int32 input of the graph.
struct Table {
  std::string name;
  Shape shape;
  std::vector<int32_t> values;
};

// A rule's constructor reads its settings from the manifest's `geometry`, and calls `invalid` if they cannot work.
class Rule {
 public:
  virtual ~Rule() = default;

  // The steps for an upright image of this size.
  virtual PreprocessingPlan plan(Size image) const = 0;
  // True if the tower takes a whole picture at its own resolution, and not tiles of one size.
  virtual bool is_native() const = 0;
  // The graph's inputs in order: `pixels`, and then any tables.
  virtual std::vector<Tensor> graph_inputs() const = 0;
  // The values of those tables for a picture with this grid of merged patches.
  virtual std::vector<Table> tables(Cut /*grid*/) const { return {}; }
  // How many embeddings a picture with this grid gives, unless the graph gives a fixed number.
  virtual int64_t embeddings(Cut grid) const { return grid.rows * grid.columns; }
  // The steps for each frame of a clip that has this many.
  virtual PreprocessingPlan plan_frame(Size frame, int64_t /*frames*/) const { return plan(frame); }
  // True if an image of any size makes one tile or one picture, as a video's frame must.
  virtual bool gives_one_item() const { return is_native(); }
  // How many consecutive frames of a video the tower takes as one picture.
  virtual int64_t frames_in_item() const { return 1; }
  // How many of each tile's embeddings, at its end, are the model's newline and not a part of the image.
  virtual int64_t newline_embeddings() const { return 0; }
  // True if an image becomes several pictures, which differ in their numbers of embeddings.
  virtual bool has_views() const { return false; }
  // True if those are an opening, a newline and a closing. The LLM then reads the opening, each row of merged patches
  // with the newline after it, and the closing.
  virtual bool is_lined() const { return false; }
  // The rule for an image that shares its prompt with other images.
  virtual const Rule& among_others() const { return *this; }
  // Called once, with the embeddings that the graph gives for each tile or picture, or with kDynamic if it gives one
  // for each merged patch. It calls `invalid` if the rule cannot work with that.
  virtual void accept_output(int64_t /*embeddings_per_item*/) {}

  const Size tile;  // under a native rule, a merged patch
  const Filter filter;

 protected:
  explicit Rule(Record& settings);
  void require_square_tile() const;
  static void require_fixed_output(int64_t embeddings_per_item);
};

// For a tower that takes tiles of one size. Each tile is one item of a batch.
class TiledRule : public Rule {
 public:
  explicit TiledRule(Record& settings) : Rule(settings) {}
  bool is_native() const final { return false; }
  std::vector<Tensor> graph_inputs() const override;
  void accept_output(int64_t embeddings_per_item) override { require_fixed_output(embeddings_per_item); }
};

// For a tower that takes a whole picture as a sequence of merged patches.
class NativeRule : public Rule {
 public:
  explicit NativeRule(Record& settings) : Rule(settings) {}
  bool is_native() const final { return true; }
  std::vector<Tensor> graph_inputs() const override;
  // `cells` has each merged patch's row and column.
  std::vector<Table> tables(Cut grid) const override;

 protected:
  // The plan that stretches the whole image to this grid of merged patches.
  PreprocessingPlan stretched_to(int64_t columns, int64_t rows) const;
};

// Makes the rule that the manifest's `geometry` names.
std::unique_ptr<Rule> parse_rule(const Json& geometry);

[[noreturn]] void too_thin(Size image, const std::string& cause);

inline int64_t ceiling(int64_t top, int64_t bottom) { return (top + bottom - 1) / bottom; }
inline double ratio(int64_t top, int64_t bottom) { return double(top) / double(bottom); }
inline int64_t longer(Size size) { return std::max(size.width, size.height); }
inline int64_t shorter(Size size) { return std::min(size.width, size.height); }

inline Size with_longer_edge(Size size, int64_t edge) {
  const double aspect = ratio(size.width, size.height);
  return size.width >= size.height ? Size{edge, int64_t(edge / aspect)} : Size{int64_t(edge * aspect), edge};
}

}  // namespace vb
