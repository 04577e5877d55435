// Appends JSON to a string, with no tree in between.

#ifndef QUIRE_COORDINATOR_API_HTTP_JSON_WRITER_H_
#define QUIRE_COORDINATOR_API_HTTP_JSON_WRITER_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace quire {

// Supplies the commas. The caller pairs brackets, and keys with values.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& BeginObject() { return Open('{'); }
  JsonWriter& EndObject() { return Close('}'); }
  JsonWriter& BeginArray() { return Open('['); }
  JsonWriter& EndArray() { return Close(']'); }
  JsonWriter& Key(std::string_view key);

  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& String(std::string_view text);
  JsonWriter& Int(int64_t value);
  JsonWriter& Ints(std::span<const int32_t> values);
  // The shortest digits that read back as `value`, which must be finite.
  JsonWriter& Float(float value);
  JsonWriter& Null() { return Raw("null"); }
  // A value, or members of the open object, that is JSON already.
  JsonWriter& Raw(std::string_view json);

 private:
  JsonWriter& Open(char bracket);
  JsonWriter& Close(char bracket);

  std::string& out_;
  bool needs_comma_ = false;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_HTTP_JSON_WRITER_H_
