#include "coordinator/api/request/request_fields.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "common/status.h"
#include "nlohmann/json.hpp"

namespace quire {
namespace {

// Runs before the parser, whose objects take quadratic time to fill. Syntax
// errors are left for the parser to find.
absl::Status CheckJsonSize(std::string_view text) {
  std::array<int, kMaxJsonDepth + 1> members{};
  int depth = 0;
  int all_members = 0;
  int values = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) {
        if (text[i] == '\\') ++i;
      }
    } else if (byte == '{' || byte == '[') {
      if (++depth > kMaxJsonDepth) {
        return InvalidArgument("nested deeper than ", kMaxJsonDepth, " levels");
      }
      members[depth] = 0;
      ++values;
    } else if (byte == '}' || byte == ']') {
      if (depth > 0) --depth;
    } else if (byte == ',') {
      ++values;
    } else if (byte == ':') {
      if (++members[depth] > kMaxJsonMembersPerObject ||
          ++all_members > kMaxJsonMembers) {
        return InvalidArgument("more than ", kMaxJsonMembersPerObject,
                               " members in an object, or ", kMaxJsonMembers,
                               " in all");
      }
    }
    if (values > kMaxJsonValues) {
      return InvalidArgument("more than ", kMaxJsonValues, " values");
    }
  }
  return absl::OkStatus();
}

// Without the library's error code, and without its copy of the input.
std::string_view Explain(const Json::exception& error) {
  constexpr size_t kMaxLength = 200;
  std::string_view message = error.what();
  message.remove_prefix(message.find(' ') + 1);
  return message.substr(0, std::min(message.find("; last read"), kMaxLength));
}

std::optional<int64_t> ToInteger(const Json& value) {
  if (value.is_number_unsigned()) {
    if (!std::in_range<int64_t>(value.get<uint64_t>())) return std::nullopt;
  } else if (value.is_number_float()) {
    // Some languages write 5 as 5.0.
    const double real = value.get<double>();
    if (real != std::floor(real) || std::abs(real) > 0x1p53) {
      return std::nullopt;
    }
  } else if (!value.is_number_integer()) {
    return std::nullopt;
  }
  return value.get<int64_t>();
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     std::string_view field) {
  QUIRE_RETURN_IF_ERROR(Annotate(CheckJsonSize(text), field));
  try {
    Json value = Json::parse(text);
    if (value.is_object()) return absl::StatusOr<Json>(std::move(value));
  } catch (const Json::exception& error) {
    return InvalidArgument(field, ": not valid JSON: ", Explain(error));
  }
  return InvalidArgument(field, ": must be a JSON object");
}

Json* RequestFields::Find(std::string_view name) {
  const auto member = object_.find(name);
  return member == object_.end() || member->is_null() ? nullptr : &*member;
}

SharedJson RequestFields::TakeList(std::string_view name) {
  Json* value = Find(name);
  if (value == nullptr) return nullptr;
  if (value->is_array()) return std::make_shared<Json>(std::move(*value));
  Fail(name, "must be a list");
  return nullptr;
}

SharedJson RequestFields::TakeObject(std::string_view name) {
  Json* value = Find(name);
  if (value == nullptr) return nullptr;
  if (value->is_object()) return std::make_shared<Json>(std::move(*value));
  Fail(name, "must be an object");
  return nullptr;
}

void RequestFields::Convert(std::string_view name, Json& value, bool& out) {
  if (!value.is_boolean()) return Fail(name, "must be true or false");
  out = value.get<bool>();
}

void RequestFields::Convert(std::string_view name, Json& value, int64_t& out) {
  const std::optional<int64_t> integer = ToInteger(value);
  if (!integer) return Fail(name, "must be an integer that fits in 64 bits");
  out = *integer;
}

void RequestFields::Convert(std::string_view name, Json& value, double& out) {
  if (!value.is_number()) return Fail(name, "must be a number");
  out = value.get<double>();
}

void RequestFields::Convert(std::string_view name, Json& value,
                            std::string& out) {
  if (!value.is_string()) return Fail(name, "must be a string");
  out = std::move(value.get_ref<std::string&>());
}

void RequestFields::Convert(std::string_view name, Json& value,
                            std::vector<int32_t>& out) {
  if (!value.is_array()) return Fail(name, "must be a list of token ids");
  out.clear();
  out.reserve(value.size());
  for (const Json& element : value) {
    const std::optional<int64_t> id = ToInteger(element);
    if (!id || !std::in_range<int32_t>(*id)) {
      return Fail(name, Concat("element ", out.size(), " is not a token id"));
    }
    out.push_back(static_cast<int32_t>(*id));
  }
}

void RequestFields::Fail(std::string_view name, std::string_view problem) {
  if (status_.ok()) status_ = InvalidArgument(name, ": ", problem);
}

void ReadSamplingOptions(RequestFields& fields, SamplingOptions& options) {
  fields.Read("temperature", options.temperature);
  fields.Read("top_k", options.top_k);
  fields.Read("top_p", options.top_p);
  fields.Read("min_p", options.min_p);
  fields.Read("repetition_penalty", options.repetition_penalty);
  fields.Read("frequency_penalty", options.frequency_penalty);
  fields.Read("presence_penalty", options.presence_penalty);
  fields.Read("skip_special_tokens", options.skip_special_tokens);
}

}  // namespace quire
