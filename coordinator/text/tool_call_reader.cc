#include "coordinator/text/tool_call_reader.h"

#include <utility>

#include "coordinator/text/json_value.h"
#include "coordinator/text/strings.h"

namespace quire {

ToolCallReader::Progress ToolCallReader::Push(char byte) {
  text_ += byte;
  if (in_string_) {
    if (!std::exchange(escaped_, false)) {
      escaped_ = byte == '\\';
      in_string_ = byte != '"';
    }
    return byte == '\n' ? Progress::kMalformed : Progress::kReading;
  }
  in_string_ = byte == '"';
  if (byte == '}' || byte == ']') --depth_;
  if (depth_ == 0 || (depth_ == 1 && (byte == ':' || byte == ','))) {
    delimiters_.push_back(text_.size() - 1);
  }
  if (byte == '{' || byte == '[') ++depth_;
  if (depth_ == 0) return Progress::kComplete;
  // Giving up at the first foreign byte lets prose stream and tags be seen.
  constexpr std::string_view kJsonBytes =
      "{}[]:,\" \t\r\n0123456789+-.Etruefalsn";
  return kJsonBytes.find(byte) == std::string_view::npos ? Progress::kMalformed
                                                         : Progress::kReading;
}

std::string_view ToolCallReader::RawMember(std::string_view key) const {
  const auto part = [&](size_t i) {
    return Trim(std::string_view(text_).substr(
        delimiters_[i] + 1, delimiters_[i + 1] - delimiters_[i] - 1));
  };
  std::string_view value;
  for (size_t i = 0; i + 2 < delimiters_.size(); i += 2) {
    const auto name = ParseTemplateValue(part(i));
    if (name.ok() && name->is_string() && name->text() == key)
      value = part(i + 1);
  }
  return value;
}

std::optional<ToolCall> ToolCallReader::Call(bool require_arguments) const {
  const auto object = ParseTemplateValue(text_);
  if (!object.ok() || !object->is_dict()) return std::nullopt;
  const jinja::Value* name = object->dict().Find("name");
  if (name == nullptr || !name->is_string() || !name->truthy())
    return std::nullopt;
  for (const std::string_view key : {"arguments", "parameters"}) {
    const jinja::Value* arguments = object->dict().Find(key);
    if (arguments == nullptr || arguments->absent()) continue;
    // Some models write the object inside a string, as the OpenAI API does.
    const std::string_view json = arguments->is_string()
                                      ? std::string_view(arguments->text())
                                      : RawMember(key);
    if (!json.starts_with('{') || !ParseTemplateValue(json).ok())
      return std::nullopt;
    return ToolCall{.name = name->text(), .arguments = std::string(json)};
  }
  if (require_arguments) return std::nullopt;
  return ToolCall{.name = name->text(), .arguments = "{}"};
}

}  // namespace quire
