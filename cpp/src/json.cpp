#include "json.hpp"

#include <nlohmann/json.hpp>

namespace vb {

using nlohmann::json;

void invalid(const std::string& cause) { throw std::invalid_argument(cause); }

Json::Json(std::shared_ptr<const json> value, std::string path) : value_(std::move(value)), path_(std::move(path)) {}

Json Json::parse(const std::string& text) {
  // The library recurses to copy or print a value, so depth is bounded as it is read.
  const auto shallow = [](int depth, json::parse_event_t, json&) {
    if (depth >= 32) invalid("it is nested too deeply");
    return true;
  };
  return {std::make_shared<const json>(json::parse(text, shallow)), ""};
}

void Json::expect(bool holds, const std::string& kind) const {
  if (!holds) invalid((path_.empty() ? "it" : path_) + " must be " + kind);
}

bool Json::is_null() const { return value_->is_null(); }
bool Json::is_text() const { return value_->is_string(); }
bool Json::is_list() const { return value_->is_array(); }

bool Json::flag() const {
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

double Json::number() const {
  expect(value_->is_number(), "a number");
  return value_->get<double>();
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const bool fits = value_->is_number_unsigned() ? value_->get<uint64_t>() <= INT64_MAX : value_->is_number_integer();
  expect(fits && value_->get<int64_t>() >= least && value_->get<int64_t>() <= most,
         "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  return value_->get<int64_t>();
}

std::string Json::text() const {
  expect(is_text(), "a string");
  return value_->get<std::string>();
}

std::string Json::one_of(const std::vector<const char*>& choices) const {
  const std::string chosen = text();
  if (std::find(choices.begin(), choices.end(), chosen) == choices.end())
    invalid("unknown " + path_.substr(path_.rfind('.') + 1) + " " + chosen);
  return chosen;
}

Size Json::size() const {
  const std::vector<Json> edges = list(2, 2);
  return {edges[0].positive(), edges[1].positive()};
}

std::vector<Json> Json::list(size_t fewest, size_t most) const {
  expect(is_list(), "a list");
  expect(value_->size() >= fewest && value_->size() <= most,
         "a list of " + std::to_string(fewest) + (fewest == most ? "" : " or more"));
  std::vector<Json> elements;
  for (const json& element : *value_) elements.push_back({{value_, &element}, path_});
  return elements;
}

std::map<std::string, Json> Json::fields() const {
  expect(value_->is_object(), "an object");
  std::map<std::string, Json> fields;
  for (const auto& [name, value] : value_->get_ref<const json::object_t&>())
    fields.emplace(name, Json({value_, &value}, path_.empty() ? name : path_ + "." + name));
  return fields;
}

Record::Record(const Json& value)
    : unread_(value.fields()), where_(value.path().empty() ? "" : " in " + value.path()) {}
Record::~Record() = default;

Json Record::operator[](const std::string& name) {
  const auto value = optional(name);
  if (!value) invalid("missing field " + name + where_);
  return *value;
}

std::optional<Json> Record::optional(const std::string& name) {
  const auto field = unread_.extract(name);
  if (!field) return std::nullopt;
  return field.mapped();
}

std::optional<Json> Record::nullable(const std::string& name) {
  const auto value = optional(name);
  return value && value->is_null() ? std::nullopt : value;
}

bool Record::flag(const std::string& name, bool otherwise) {
  const auto value = optional(name);
  return value ? value->flag() : otherwise;
}

std::string Record::text(const std::string& name, const char* otherwise) {
  const auto value = optional(name);
  return value ? value->text() : otherwise;
}

std::string Record::one_of(const std::string& name, const std::vector<const char*>& choices) {
  const auto value = optional(name);
  return value ? value->one_of(choices) : choices[0];
}

std::vector<Json> Record::list(const std::string& name) {
  const auto value = optional(name);
  return value ? value->list() : std::vector<Json>{};
}

std::map<std::string, Json> Record::fields(const std::string& name) {
  const auto value = optional(name);
  return value ? value->fields() : std::map<std::string, Json>{};
}

void Record::finish() const {
  if (!unread_.empty()) invalid("unknown field " + unread_.begin()->first + where_);
}

}  // namespace vb
