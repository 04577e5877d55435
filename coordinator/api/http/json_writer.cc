#include "coordinator/api/http/json_writer.h"

#include <array>
#include <charconv>

#include "coordinator/text/utf8.h"

namespace quire {
namespace {

void AppendEscape(char32_t code_point, std::string& out) {
  constexpr std::string_view kPlain = "\"\\\n\r\t";
  constexpr std::string_view kEscaped = "\"\\nrt";
  constexpr std::string_view kDigits = "0123456789abcdef";
  out += '\\';
  const size_t known = code_point < 0x80
                           ? kPlain.find(static_cast<char>(code_point))
                           : std::string_view::npos;
  if (known != std::string_view::npos) {
    out += kEscaped[known];
    return;
  }
  out += 'u';
  for (int shift = 12; shift >= 0; shift -= 4) {
    out += kDigits[(code_point >> shift) & 0xFU];
  }
}

// Python's splitlines(), which some clients use on event streams, also breaks
// at U+0085, U+2028 and U+2029.
bool NeedsEscape(char32_t code_point) {
  return code_point < 0x20 || code_point == '"' || code_point == '\\' ||
         code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029;
}

template <typename T>
JsonWriter& WriteNumber(T value, JsonWriter& writer) {
  std::array<char, 32> digits;
  const char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
  return writer.Raw({digits.data(), end});
}

}  // namespace

JsonWriter& JsonWriter::Key(std::string_view key) {
  String(key);
  out_ += ':';
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::String(std::string_view text) {
  Raw("\"");
  while (!text.empty()) {
    size_t plain = 0;
    for (const unsigned char byte : text) {
      if (byte >= 0x80 || NeedsEscape(byte)) break;
      ++plain;
    }
    out_ += text.substr(0, plain);
    text.remove_prefix(plain);
    if (text.empty()) break;
    const char32_t code_point = PopCodePoint(text);
    if (NeedsEscape(code_point)) {
      AppendEscape(code_point, out_);
    } else {
      AppendCodePoint(code_point, out_);
    }
  }
  out_ += '"';
  return *this;
}

JsonWriter& JsonWriter::Int(int64_t value) { return WriteNumber(value, *this); }

JsonWriter& JsonWriter::Ints(std::span<const int32_t> values) {
  BeginArray();
  for (const int32_t value : values) Int(value);
  return EndArray();
}

JsonWriter& JsonWriter::Float(float value) { return WriteNumber(value, *this); }

JsonWriter& JsonWriter::Raw(std::string_view json) {
  if (needs_comma_) out_ += ',';
  out_ += json;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::Open(char bracket) {
  Raw({&bracket, 1});
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::Close(char bracket) {
  out_ += bracket;
  needs_comma_ = true;
  return *this;
}

}  // namespace quire
