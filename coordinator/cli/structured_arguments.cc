// The parts of arguments.h that build JSON values: YAML files and dotted flags.

#include <yaml.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/file.h"
#include "common/json_field.h"
#include "common/status.h"
#include "coordinator/cli/arguments.h"

namespace quire {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 32;
// Aliases can make a small file expand without bound.
constexpr int64_t kMaxExpandedBytes = 16 << 20;

std::string Dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string_view Text(const yaml_node_t& node) {
  return {reinterpret_cast<const char*>(node.data.scalar.value),
          node.data.scalar.length};
}

// Unquoted scalars have the types of YAML 1.1, which vLLM reads.
json ScalarToJson(const yaml_node_t& node) {
  const std::string_view text = Text(node);
  if (node.data.scalar.style != YAML_PLAIN_SCALAR_STYLE) return text;
  const std::string word = absl::AsciiStrToLower(ToAbsl(text));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  if (word.empty() || word == "~" || word == "null") return nullptr;
  json number = json::parse(text, nullptr, /*allow_exceptions=*/false);
  return number.is_number() ? number : json(text);
}

class ConfigReader {
 public:
  explicit ConfigReader(yaml_document_t& document) : document_(document) {}

  absl::StatusOr<std::vector<Argument>> Read() {
    std::vector<Argument> arguments;
    const yaml_node_t* root = yaml_document_get_root_node(&document_);
    if (root == nullptr) return arguments;
    if (root->type != YAML_MAPPING_NODE)
      return InvalidArgument("expected lines of \"flag: value\"");
    for (const yaml_node_pair_t& pair : Pairs(*root)) {
      QUIRE_ASSIGN_OR_RETURN(const std::string key, Key(pair));
      QUIRE_ASSIGN_OR_RETURN(const json value, ToJson(Node(pair.value), 0));
      if (value.is_null() || (value.is_array() && value.empty())) continue;
      Argument argument = SplitArguments(std::array{"--" + key}).back();
      if (argument.flag.empty())
        return InvalidArgument(ToJsonString(key), " is not the name of a flag");
      argument.attached = true;
      for (const json& item : value.is_array() ? value : json::array({value})) {
        argument.values.push_back(item.is_string() ? item.get<std::string>()
                                                   : Dump(item));
      }
      // A revision such as 1234e56 only looks like a number.
      if (value.is_number())
        argument.values = {std::string(Text(Node(pair.value)))};
      arguments.push_back(std::move(argument));
    }
    return arguments;
  }

 private:
  const yaml_node_t& Node(int index) {
    return *yaml_document_get_node(&document_, index);
  }

  static std::span<const yaml_node_pair_t> Pairs(const yaml_node_t& node) {
    return {node.data.mapping.pairs.start, node.data.mapping.pairs.top};
  }

  absl::StatusOr<std::string> Key(const yaml_node_pair_t& pair) {
    const yaml_node_t& key = Node(pair.key);
    if (key.type != YAML_SCALAR_NODE) {
      return InvalidArgument("line ", key.start_mark.line + 1,
                             ": a key must be text");
    }
    expanded_bytes_ += std::ssize(Text(key));
    return std::string(Text(key));
  }

  absl::StatusOr<json> ToJson(const yaml_node_t& node, int depth) {
    expanded_bytes_ +=
        256 + (node.type == YAML_SCALAR_NODE ? std::ssize(Text(node)) : 0);
    if (depth > kMaxDepth || expanded_bytes_ > kMaxExpandedBytes) {
      return InvalidArgument("line ", node.start_mark.line + 1,
                             ": the value is too large or too deeply nested");
    }
    if (node.type == YAML_SCALAR_NODE) return ScalarToJson(node);
    json result =
        node.type == YAML_SEQUENCE_NODE ? json::array() : json::object();
    if (result.is_array()) {
      const auto& items = node.data.sequence.items;
      for (const int item : std::span(items.start, items.top)) {
        QUIRE_ASSIGN_OR_RETURN(result.emplace_back(),
                               ToJson(Node(item), depth + 1));
      }
      return result;
    }
    for (const yaml_node_pair_t& pair : Pairs(node)) {
      QUIRE_ASSIGN_OR_RETURN(const std::string key, Key(pair));
      QUIRE_ASSIGN_OR_RETURN(result[key], ToJson(Node(pair.value), depth + 1));
    }
    return result;
  }

  yaml_document_t& document_;
  int64_t expanded_bytes_ = 0;
};

absl::StatusOr<std::vector<Argument>> ParseConfig(const std::string& text) {
  // libyaml takes quadratic time over deeply nested brackets.
  if (text.size() > (1 << 20) || std::ranges::count_if(text, [](char c) {
                                   return c == '[' || c == '{';
                                 }) > 10'000) {
    return InvalidArgument("the file is too large");
  }
  yaml_parser_t parser;
  yaml_parser_initialize(&parser);
  const absl::Cleanup parser_deleter = [&] { yaml_parser_delete(&parser); };
  yaml_parser_set_input_string(
      &parser, reinterpret_cast<const uint8_t*>(text.data()), text.size());
  std::vector<Argument> arguments;
  while (true) {
    yaml_document_t document;
    if (yaml_parser_load(&parser, &document) == 0) {
      return InvalidArgument(
          "line ", parser.problem_mark.line + 1, ": ",
          parser.problem != nullptr ? parser.problem : "invalid YAML");
    }
    const absl::Cleanup document_deleter = [&] {
      yaml_document_delete(&document);
    };
    const yaml_node_t* root = yaml_document_get_root_node(&document);
    if (root == nullptr) return arguments;
    if (root->type == YAML_SCALAR_NODE && Text(*root).empty()) continue;
    if (!arguments.empty())
      return InvalidArgument("expected a single YAML document");
    QUIRE_ASSIGN_OR_RETURN(arguments, ConfigReader(document).Read());
  }
}

// Removes the flag's own value. Any words after it stay, as positional ones.
absl::StatusOr<std::string> TakeValue(Argument& argument) {
  if (argument.values.empty())
    return InvalidArgument(argument.flag, " needs a value");
  std::string value = std::move(argument.values.front());
  argument = {.values = {argument.values.begin() + 1, argument.values.end()}};
  return value;
}

json DottedValue(const std::string& text) {
  const auto wrapped = JsonField::ParseObject(Concat("{\"value\":", text, "}"));
  if (wrapped.ok()) return wrapped->value()["value"];
  const std::optional<int64_t> count = ParseCount(text);
  return count ? json(*count) : json(text);
}

}  // namespace

absl::Status ExpandConfigFile(std::vector<Argument>& arguments) {
  const auto find = [&](const std::string& flag) {
    return std::ranges::find(arguments, flag, &Argument::flag);
  };
  if (find("--config") == arguments.end()) return absl::OkStatus();
  QUIRE_ASSIGN_OR_RETURN(const std::string path, TakeValue(*find("--config")));
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  auto settings = ParseConfig(text);
  QUIRE_RETURN_IF_ERROR(Annotate(settings.status(), path));
  std::erase_if(*settings, [&](const Argument& setting) {
    return find(setting.flag) != arguments.end();
  });
  // Before the command line's flags, so that its --no-X overrides X here.
  const auto first_flag = std::ranges::find_if(
      arguments,
      [](const Argument& argument) { return !argument.flag.empty(); });
  arguments.insert(first_flag, settings->begin(), settings->end());
  if (find("--config") != arguments.end())
    return InvalidArgument("--config may be given only once");
  return absl::OkStatus();
}

absl::Status MergeDottedFlags(std::vector<Argument>& arguments) {
  std::map<std::string, json> objects;
  for (Argument& argument : arguments) {
    const std::vector<std::string> keys = absl::StrSplit(argument.flag, '.');
    if (keys.size() < 2) continue;
    if (keys.size() > kMaxDepth)
      return InvalidArgument(keys[0], " is nested too deeply");
    QUIRE_ASSIGN_OR_RETURN(const std::string value, TakeValue(argument));
    json* place = &objects[keys[0]];
    for (const std::string& key : std::span(keys).subspan(1)) {
      if (!place->is_object()) *place = json::object();
      place = &(*place)[key];
    }
    *place = DottedValue(value);
  }
  for (const auto& [flag, object] : objects) {
    if (std::ranges::find(arguments, flag, &Argument::flag) !=
        arguments.end()) {
      return InvalidArgument("give ", flag, " whole or key by key, not both");
    }
    arguments.push_back(
        {.flag = flag, .values = {Dump(object)}, .attached = true});
  }
  return absl::OkStatus();
}

}  // namespace quire
