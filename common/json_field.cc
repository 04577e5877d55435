#include "common/json_field.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/status.h"

namespace quire {
namespace {

constexpr int kMaxDepth = 64;

// Copying and printing a value recurse, so depth is bounded before parsing.
bool NestsTooDeeply(std::string_view text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++i;
    if (in_string) continue;
    if ((c == '{' || c == '[') && ++depth > kMaxDepth) return true;
    if (c == '}' || c == ']') --depth;
  }
  return false;
}

}  // namespace

struct JsonField::Document {
  nlohmann::json root;
  absl::Status status;
};

JsonField::JsonField(std::shared_ptr<Document> document,
                     const nlohmann::json* value, std::string name)
    : document_(std::move(document)), value_(value), name_(std::move(name)) {}

absl::StatusOr<JsonField> JsonField::ParseObject(std::string_view text) {
  if (NestsTooDeeply(text)) {
    return InvalidArgument("JSON is nested more than ", kMaxDepth, " deep");
  }
  auto document = std::make_shared<Document>();
  try {
    document->root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    // What follows quotes the input, which may be long or binary.
    message = message.substr(0, message.find("; last read"));
    return InvalidArgument("invalid JSON: ", message.substr(0, 200));
  }
  if (!document->root.is_object()) {
    return InvalidArgument("expected a JSON object");
  }
  return JsonField(document, &document->root, "");
}

JsonField JsonField::operator[](std::string_view key) const {
  const nlohmann::json* child = nullptr;
  if (is_object()) {
    if (auto found = value_->find(key); found != value_->end()) child = &*found;
  } else if (present()) {
    FailAsNot("an object");
  }
  return {document_, child, Concat(name_, name_.empty() ? "" : ".", key)};
}

JsonField JsonField::Or(const JsonField& other) const {
  return present() || !other.present() ? *this : other;
}

bool JsonField::present() const { return value_ != nullptr && !is_null(); }
bool JsonField::is_null() const {
  return value_ != nullptr && value_->is_null();
}
bool JsonField::is_array() const { return present() && value_->is_array(); }
bool JsonField::is_object() const { return present() && value_->is_object(); }

int64_t JsonField::Integer(int64_t min, int64_t max,
                           std::optional<int64_t> fallback) const {
  if (!present() && fallback) return *fallback;
  if (present() && value_->is_number()) {
    // Some tools write whole numbers as 4096.0.
    const auto number = value_->get<double>();
    if (number == std::floor(number) && std::abs(number) < 0x1p63) {
      const auto integer = value_->get<int64_t>();
      if (integer >= min && integer <= max) return integer;
    }
  }
  FailAsNot(Concat("an integer from ", min, " to ", max));
  return min;
}

double JsonField::Number(std::optional<double> fallback) const {
  if (!present() && fallback) return *fallback;
  if (present() && value_->is_number()) return value_->get<double>();
  FailAsNot("a number");
  return 1;
}

double JsonField::PositiveNumber(std::optional<double> fallback) const {
  const double number = Number(fallback);
  if (number > 0) return number;
  FailAsNot("a number above 0");
  return 1;
}

bool JsonField::Bool(std::optional<bool> fallback) const {
  if (!present() && fallback) return *fallback;
  if (present() && value_->is_boolean()) return value_->get<bool>();
  FailAsNot("true or false");
  return false;
}

std::string JsonField::String(std::optional<std::string_view> fallback) const {
  if (!present() && fallback) return std::string(*fallback);
  if (present() && value_->is_string()) return value_->get<std::string>();
  FailAsNot("a string");
  return "";
}

std::vector<JsonField> JsonField::Items() const {
  std::vector<JsonField> items;
  if (is_array()) {
    for (const nlohmann::json& item : *value_) {
      items.push_back(
          {document_, &item, Concat(name_, "[", items.size(), "]")});
    }
  } else if (present()) {
    FailAsNot("a list");
  }
  return items;
}

std::vector<std::string> JsonField::Keys() const {
  std::vector<std::string> keys;
  if (is_object()) {
    for (const auto& item : value_->items()) keys.push_back(item.key());
  } else if (present()) {
    FailAsNot("an object");
  }
  return keys;
}

void JsonField::Fail(std::string_view problem) const {
  document_->status.Update(InvalidArgument(name_, " ", problem));
}

void JsonField::FailAsNot(std::string_view expected) const {
  if (!document_->status.ok()) return;
  Fail(present() ? Concat("must be ", expected, ", not ", Excerpt())
                 : "is missing");
}

absl::Status JsonField::status() const { return document_->status; }

std::string JsonField::Dump() const {
  return present() ? value_->dump(-1, ' ', /*ensure_ascii=*/true) : "null";
}

std::string JsonField::Excerpt() const {
  constexpr size_t kLength = 60;
  const std::string text = Dump();
  return text.size() > kLength ? text.substr(0, kLength) + "..." : text;
}

std::string ToJsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                   nlohmann::json::error_handler_t::replace);
}

}  // namespace quire
