// Reads typed values out of a JSON file, with errors that name the field.

#ifndef QUIRE_COMMON_JSON_FIELD_H_
#define QUIRE_COMMON_JSON_FIELD_H_

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// A place in a document, which may be absent. A null counts as absent.
//
// A getter that meets a wrong type, a value out of range, or an absent field
// with no fallback returns a value that is in range, and the document keeps
// the first such error. Read a group of fields, then check status().
class JsonField {
 public:
  // Fails unless `text` is an object nested at most 64 deep.
  static absl::StatusOr<JsonField> ParseObject(std::string_view text);

  JsonField operator[](std::string_view key) const;
  // This field if it is present, else `other` if that is.
  JsonField Or(const JsonField& other) const;

  bool present() const;
  bool is_null() const;  // Written as null, rather than left out.
  bool is_array() const;
  bool is_object() const;
  const std::string& name() const { return name_; }  // Such as "a.b[2]".

  int64_t Integer(int64_t min, int64_t max,
                  std::optional<int64_t> fallback = {}) const;
  double Number(std::optional<double> fallback = {}) const;
  double PositiveNumber(std::optional<double> fallback = {}) const;
  bool Bool(std::optional<bool> fallback = {}) const;
  std::string String(std::optional<std::string_view> fallback = {}) const;
  // Both are empty if the field is absent.
  std::vector<JsonField> Items() const;
  std::vector<std::string> Keys() const;

  // Records "NAME PROBLEM" as the document's error, unless it has one.
  void Fail(std::string_view problem) const;
  absl::Status status() const;

  // The value as JSON text, and its first few characters for messages.
  std::string Dump() const;
  std::string Excerpt() const;

  // The parsed value. Requires present().
  const nlohmann::json& value() const { return *value_; }

 private:
  struct Document;

  JsonField(std::shared_ptr<Document> document, const nlohmann::json* value,
            std::string name);
  void FailAsNot(std::string_view expected) const;

  std::shared_ptr<Document> document_;
  const nlohmann::json* value_;
  std::string name_;
};

// Quotes and escapes `text`. Bytes that are not UTF-8 become U+FFFD.
std::string ToJsonString(std::string_view text);

}  // namespace quire

#endif  // QUIRE_COMMON_JSON_FIELD_H_
