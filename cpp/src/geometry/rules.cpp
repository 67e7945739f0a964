// The table of geometry rules. Nothing else knows which rules there are.
#include "geometry/adaptive.hpp"
#include "geometry/area.hpp"
#include "geometry/best_fit.hpp"
#include "geometry/box.hpp"
#include "geometry/closest_ratio.hpp"
#include "geometry/closest_scale.hpp"
#include "geometry/filled.hpp"
#include "geometry/fixed_size.hpp"
#include "geometry/padded.hpp"
#include "geometry/quarters.hpp"
#include "geometry/slices.hpp"
#include "geometry/tiles.hpp"
#include "geometry/two_squares.hpp"

namespace vb {
namespace {

template <class Subclass>
std::unique_ptr<Rule> make(Record& settings) {
  return std::make_unique<Subclass>(settings);
}

constexpr struct {
  const char* name;  // the manifest's `rule`
  std::unique_ptr<Rule> (*make)(Record&);
} kRules[] = {
    {"area", make<Area>},
    {"best_fit", make<BestFit>},
    {"box", make<Box>},
    {"closest_ratio", make<ClosestRatio>},
    {"filled", make<Filled>},
    {"fixed", make<FixedSize>},
    {"padded", make<Padded>},
    {"quarters", make<Quarters>},
    {"tiles", make<Tiles>},
    {"closest_scale", make<ClosestScale>},
    {"adaptive", make<Adaptive>},
    {"slices", make<Slices>},
    {"two_squares", make<TwoSquares>},
};

}  // namespace

std::unique_ptr<Rule> parse_rule(const Json& geometry) {
  Record settings(geometry);
  const std::string name = settings["rule"].text();
  for (const auto& entry : kRules) {
    if (name != entry.name) continue;
    std::unique_ptr<Rule> rule = entry.make(settings);
    settings.finish();
    return rule;
  }
  invalid("unknown geometry rule " + name);
}

}  // namespace vb
