#include "coordinator/text/tokenizer_spec.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <optional>

#include "common/status.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

// A missing member is an error code, which further look-ups pass along.
using Json = simdjson::simdjson_result<simdjson::dom::element>;
using StageReader = absl::Status (*)(Json, TokenizerSpec&);

constexpr size_t kMaxStages = 16;
constexpr size_t kMaxStageTextBytes = 16;
constexpr size_t kMaxAddedTokenBytes = 1024;
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

template <typename T>
T Get(Json json, T otherwise) {
  T value{};
  return json.get(value) == simdjson::SUCCESS ? value : otherwise;
}

Json Found(const simdjson::dom::element& value) {
  return simdjson::dom::element(value);
}

std::string_view Text(Json json) { return Get<std::string_view>(json, {}); }

bool IsAbsent(Json json) {
  return json.error() != simdjson::SUCCESS || json.is_null();
}

// Empty unless `json` is an array.
std::vector<Json> Items(Json json) {
  std::vector<Json> items;
  if (!json.is_array()) return items;
  const simdjson::dom::array array = json.get_array().value_unsafe();
  items.reserve(array.size());
  for (const auto item : array) items.push_back(Found(item));
  return items;
}

absl::Status Unsupported(std::string_view what) {
  return InvalidArgument("'", Excerpt(what), "' is not supported");
}

absl::StatusOr<int32_t> ReadId(Json json) {
  const auto id = Get<int64_t>(json, -1);
  if (id < 0 || id > kMaxTokenId) {
    return InvalidArgument("a token id must be an integer from 0 to ",
                           kMaxTokenId);
  }
  return static_cast<int32_t>(id);
}

absl::StatusOr<std::string> ReadShortText(Json stage, std::string_view key) {
  if (!stage[key].is_string() || Text(stage[key]).size() > kMaxStageTextBytes) {
    return InvalidArgument(Text(stage["type"]), " needs a string '", key,
                           "' of at most ", kMaxStageTextBytes, " bytes");
  }
  return std::string(Text(stage[key]));
}

absl::StatusOr<Pattern> ReadPattern(Json stage) {
  const Json pattern = stage["pattern"];
  if (pattern["Regex"].is_string())
    return Pattern::Regex(Text(pattern["Regex"]));
  if (Text(pattern["String"]).empty()) {
    return InvalidArgument(Text(stage["type"]), " needs a pattern");
  }
  return Pattern::Literal(Text(pattern["String"]));
}

// Lists the stages in order, opening each Sequence through its member `list`.
void Flatten(Json stage, std::string_view list, std::vector<Json>& stages) {
  if (IsAbsent(stage)) return;
  if (Text(stage["type"]) != "Sequence" || !stage[list].is_array()) {
    stages.push_back(stage);
    return;
  }
  for (const Json& item : Items(stage[list])) Flatten(item, list, stages);
}

absl::Status ReadStages(Json root, std::string_view key, std::string_view list,
                        StageReader read, TokenizerSpec& spec) {
  std::vector<Json> stages;
  Flatten(root[key], list, stages);
  if (stages.size() > kMaxStages) {
    return InvalidArgument(key, " has more than ", kMaxStages, " stages");
  }
  for (const Json& stage : stages) {
    QUIRE_RETURN_IF_ERROR(Annotate(read(stage, spec), key));
  }
  return absl::OkStatus();
}

absl::Status ReadNormalizer(Json stage, TokenizerSpec& spec) {
  const std::string_view type = Text(stage["type"]);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    spec.normalizer.emplace_back(UnicodeForm{.compose = type.back() == 'C',
                                             .compatibility = type[2] == 'K'});
  } else if (type == "Prepend") {
    QUIRE_ASSIGN_OR_RETURN(auto prefix, ReadShortText(stage, "prepend"));
    spec.normalizer.emplace_back(PrependText{std::move(prefix)});
  } else if (type == "Replace") {
    QUIRE_ASSIGN_OR_RETURN(auto pattern, ReadPattern(stage));
    QUIRE_ASSIGN_OR_RETURN(auto content, ReadShortText(stage, "content"));
    spec.normalizer.emplace_back(ReplaceText{
        .pattern = std::move(pattern), .replacement = std::move(content)});
  } else {
    return Unsupported(type);
  }
  return absl::OkStatus();
}

absl::Status AddSplit(absl::StatusOr<Pattern> pattern, SplitBehavior behavior,
                      TokenizerSpec& spec, bool invert = false) {
  QUIRE_RETURN_IF_ERROR(pattern.status());
  spec.pre_tokenizer.emplace_back(SplitWords{
      .pattern = *std::move(pattern), .behavior = behavior, .invert = invert});
  return absl::OkStatus();
}

absl::Status ReadSplit(Json stage, TokenizerSpec& spec) {
  // In the order of SplitBehavior.
  constexpr std::array<std::string_view, 5> kBehaviors = {
      "Removed", "Isolated", "MergedWithPrevious", "MergedWithNext",
      "Contiguous"};
  const std::string_view name = Text(stage["behavior"]);
  const size_t index = std::ranges::find(kBehaviors, name) - kBehaviors.begin();
  if (index == kBehaviors.size()) {
    return Unsupported(Concat("Split with behavior ", name));
  }
  return AddSplit(ReadPattern(stage), static_cast<SplitBehavior>(index), spec,
                  Get(stage["invert"], false));
}

absl::StatusOr<MarkSpaces> ReadMetaspace(Json stage) {
  MarkSpaces mark{.marker = std::string(Text(stage["replacement"]))};
  if (CountCodePoints(mark.marker) != 1) {
    return InvalidArgument("Metaspace needs one character as its replacement");
  }
  const auto scheme = Get<std::string_view>(stage["prepend_scheme"], "always");
  if (scheme == "never" || !Get(stage["add_prefix_space"], true)) {
    mark.prepend = PrependScheme::kNever;
  } else if (scheme == "first") {
    mark.prepend = PrependScheme::kFirst;
  } else if (scheme != "always") {
    return Unsupported(Concat("Metaspace with prepend_scheme ", scheme));
  }
  return mark;
}

absl::Status ReadPreTokenizer(Json stage, TokenizerSpec& spec) {
  const std::string_view type = Text(stage["type"]);
  if (spec.model.byte_level)
    return Unsupported(Concat(type, " after ByteLevel"));
  if (type == "Split") return ReadSplit(stage, spec);
  if (type == "Digits") {
    return AddSplit(Pattern::Regex(R"(\p{N})"),
                    Get(stage["individual_digits"], false)
                        ? SplitBehavior::kIsolated
                        : SplitBehavior::kContiguous,
                    spec);
  }
  if (type == "Metaspace") {
    QUIRE_ASSIGN_OR_RETURN(const MarkSpaces mark, ReadMetaspace(stage));
    spec.pre_tokenizer.emplace_back(mark);
    if (!Get(stage["split"], true)) return absl::OkStatus();
    return AddSplit(Pattern::Literal(mark.marker),
                    SplitBehavior::kMergedWithNext, spec);
  }
  if (type != "ByteLevel") return Unsupported(type);
  spec.model.byte_level = true;
  if (Get(stage["add_prefix_space"], false)) {
    spec.pre_tokenizer.emplace_back(MarkSpaces{.marker = " "});
  }
  if (!Get(stage["use_regex"], true)) return absl::OkStatus();
  return AddSplit(Pattern::Regex(kGpt2Words), SplitBehavior::kIsolated, spec);
}

absl::Status ReadPostProcessor(Json stage, TokenizerSpec& spec) {
  const std::string_view type = Text(stage["type"]);
  if (type == "ByteLevel") return absl::OkStatus();  // It only moves offsets.
  if (type != "TemplateProcessing") return Unsupported(type);
  std::vector<int32_t> prefix;
  int sequences = 0;
  for (const Json& piece : Items(stage["single"])) {
    if (!IsAbsent(piece["Sequence"])) {
      ++sequences;
      continue;
    }
    const std::string_view name = Text(piece["SpecialToken"]["id"]);
    const Json ids = stage["special_tokens"][name]["ids"];
    if (!ids.is_array()) {
      return InvalidArgument("special token '", Excerpt(name), "' has no ids");
    }
    for (const Json& item : Items(ids)) {
      QUIRE_ASSIGN_OR_RETURN(const int32_t id, ReadId(item));
      (sequences == 0 ? prefix : spec.suffix_ids).push_back(id);
    }
  }
  if (sequences != 1) {
    return InvalidArgument("the 'single' template must hold the text once");
  }
  spec.prefix_ids.insert(spec.prefix_ids.begin(), prefix.begin(), prefix.end());
  return absl::OkStatus();
}

// Takes [Replace | Metaspace]* [ByteLevel | ByteFallback]? [Fuse Strip?]?, the
// chains whose result can be worked out token by token.
absl::Status ReadDecoder(Json root, DecoderSpec& decoder) {
  std::vector<Json> stages;
  Flatten(root, "decoders", stages);
  if (stages.empty() || stages.size() > 4) {
    return InvalidArgument("it must have from 1 to 4 stages");
  }
  bool spelled = true;  // Tokens still have their own spellings.
  bool fused = false;
  for (const Json& stage : stages) {
    const std::string_view type = Text(stage["type"]);
    const std::string_view from = Text(stage["pattern"]["String"]);
    if (type == "Replace" && spelled && !from.empty()) {
      QUIRE_ASSIGN_OR_RETURN(auto to, ReadShortText(stage, "content"));
      decoder.replacements.emplace_back(from, std::move(to));
    } else if (type == "Metaspace" && spelled) {
      QUIRE_ASSIGN_OR_RETURN(const MarkSpaces mark, ReadMetaspace(stage));
      decoder.replacements.emplace_back(mark.marker, " ");
      decoder.strip_leading_space = mark.prepend != PrependScheme::kNever;
    } else if ((type == "ByteLevel" || type == "ByteFallback") && spelled) {
      decoder.byte_level = fused = type == "ByteLevel";
      decoder.byte_fallback = !decoder.byte_level;
      spelled = false;
    } else if (type == "Fuse") {
      fused = true;
      spelled = false;
    } else if (type == "Strip" && fused && !decoder.strip_leading_space &&
               Text(stage["content"]) == " " &&
               Get<uint64_t>(stage["start"], 0) <= 1 &&
               Get<uint64_t>(stage["stop"], 0) == 0) {
      decoder.strip_leading_space = Get<uint64_t>(stage["start"], 0) == 1;
    } else {
      return InvalidArgument("'", Excerpt(type),
                             "' is not supported with these settings or in "
                             "this position");
    }
  }
  return absl::OkStatus();
}

absl::Status ReadMerges(Json merges, BpeSpec& model) {
  if (!merges.is_array()) return InvalidArgument("'merges' must be an array");
  for (const Json& merge : Items(merges)) {
    const std::string_view joined = Text(merge);
    const size_t space = joined.find(' ');
    if (joined.starts_with("#version")) continue;
    if (space != std::string_view::npos) {
      model.merges.emplace_back(joined.substr(0, space),
                                joined.substr(space + 1));
    } else if (merge.at(0).is_string() && merge.at(1).is_string() &&
               IsAbsent(merge.at(2))) {
      model.merges.emplace_back(Text(merge.at(0)), Text(merge.at(1)));
    } else {
      return InvalidArgument("merge ", model.merges.size(),
                             " is not a pair of tokens");
    }
  }
  return absl::OkStatus();
}

absl::Status ReadModel(Json json, BpeSpec& model) {
  const auto type = Get<std::string_view>(json["type"], "BPE");
  if (type != "BPE") return Unsupported(type);
  if (Get(json["dropout"], 0.0) != 0) return Unsupported("dropout");
  for (const auto* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!Text(json[key]).empty()) return Unsupported(key);
  }
  model.unknown_token = Text(json["unk_token"]);
  model.fuse_unknown = Get(json["fuse_unk"], false);
  model.byte_fallback = Get(json["byte_fallback"], false);
  model.ignore_merges = Get(json["ignore_merges"], false);
  simdjson::dom::object vocabulary;
  if (json["vocab"].get(vocabulary) != simdjson::SUCCESS) {
    return InvalidArgument("'vocab' must be an object");
  }
  model.vocabulary.reserve(vocabulary.size());
  for (auto [spelling, value] : vocabulary) {
    QUIRE_ASSIGN_OR_RETURN(const int32_t id, ReadId(Found(value)));
    model.vocabulary.emplace_back(spelling, id);
  }
  return ReadMerges(json["merges"], model);
}

absl::Status ReadAddedToken(Json json, TokenizerSpec& spec) {
  const std::string_view content = Text(json["content"]);
  if (!json["content"].is_string() || content.size() > kMaxAddedTokenBytes) {
    return InvalidArgument("an added token needs a 'content' of at most ",
                           kMaxAddedTokenBytes, " bytes");
  }
  const bool special = Get(json["special"], false);
  spec.added_tokens.push_back(
      {.content = content,
       .token = {.single_word = Get(json["single_word"], false),
                 .strip_left = Get(json["lstrip"], false),
                 .strip_right = Get(json["rstrip"], false)},
       .special = special,
       .normalized = Get(json["normalized"], !special)});
  return absl::OkStatus();
}

absl::Status ReadAddedTokens(Json root, Json config, TokenizerSpec& spec) {
  for (const Json& token : Items(root["added_tokens"])) {
    QUIRE_RETURN_IF_ERROR(ReadAddedToken(token, spec));
  }
  simdjson::dom::object listed;
  if (config["added_tokens_decoder"].get(listed) != simdjson::SUCCESS) {
    return absl::OkStatus();
  }
  std::vector<simdjson::dom::key_value_pair> by_id;
  for (const auto entry : listed) by_id.push_back(entry);
  std::ranges::stable_sort(by_id, {}, [](const auto& entry) {
    return std::pair(entry.key.size(), entry.key);
  });
  for (auto [id, token] : by_id) {
    QUIRE_RETURN_IF_ERROR(ReadAddedToken(Found(token), spec));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerSpec> ParseTokenizerSpec(std::string_view json,
                                                 std::string_view config_json) {
  const auto parsers = std::make_shared<std::array<simdjson::dom::parser, 2>>();
  json = WithoutByteOrderMark(json);
  if (json.empty()) return InvalidArgument("the file is empty");
  const Json root = parsers->front().parse(json.data(), json.size());
  const Json config =
      parsers->back().parse(config_json.data(), config_json.size());
  if (root.error() != simdjson::SUCCESS) {
    return InvalidArgument("not valid JSON: ",
                           simdjson::error_message(root.error()));
  }
  TokenizerSpec spec{.storage = parsers};
  QUIRE_RETURN_IF_ERROR(
      Annotate(ReadModel(root["model"], spec.model), "model"));
  QUIRE_RETURN_IF_ERROR(ReadAddedTokens(root, config, spec));
  QUIRE_RETURN_IF_ERROR(
      ReadStages(root, "normalizer", "normalizers", ReadNormalizer, spec));
  QUIRE_RETURN_IF_ERROR(ReadStages(root, "pre_tokenizer", "pretokenizers",
                                   ReadPreTokenizer, spec));
  QUIRE_RETURN_IF_ERROR(ReadStages(root, "post_processor", "processors",
                                   ReadPostProcessor, spec));
  QUIRE_RETURN_IF_ERROR(
      Annotate(ReadDecoder(root["decoder"], spec.decoder), "decoder"));
  return spec;
}

}  // namespace quire
