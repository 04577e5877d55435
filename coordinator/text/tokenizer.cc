#include "coordinator/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "common/file.h"
#include "common/status.h"
#include "coordinator/text/byte_alphabet.h"
#include "coordinator/text/detokenizer.h"
#include "coordinator/text/strings.h"
#include "coordinator/text/tokenizer_spec.h"
#include "coordinator/text/utf8.h"

namespace quire {

struct TokenizerPipeline {
  // A token's spelling and then its bytes lie in `token_text`, from `offset`.
  struct Token {
    size_t offset = 0;
    uint32_t spelling_size = 0;
    uint32_t bytes_size = 0;
    bool special = false;
  };

  absl::Status Init(TokenizerSpec spec);
  absl::Status AddToken(const AddedTokenSpec& added, int32_t& next_id);
  void SetToken(int32_t id, std::string_view spelling, bool special);
  Token At(int32_t id) const {
    return id >= 0 && id < std::ssize(tokens) ? tokens[id] : Token();
  }
  absl::Status EncodeBetweenAddedTokens(std::string_view text,
                                        bool starts_input,
                                        std::vector<int32_t>& ids) const;

  AddedTokenMatcher added_as_written;
  std::vector<NormalizerStage> normalizer;
  AddedTokenMatcher added_as_normalized;
  std::vector<PreTokenizerStage> pre_tokenizer;
  Bpe model;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  DecoderSpec decoder;

  absl::flat_hash_map<std::string, int32_t> added_ids;
  std::vector<Token> tokens;
  std::string token_text;
};

namespace {

// BPE numbers the symbols of a word in 32 bits, after normalization.
constexpr size_t kMaxTextBytes = size_t{64} << 20U;

std::string DecodeSpelling(const DecoderSpec& decoder,
                           std::string_view spelling) {
  std::string text(spelling);
  for (const auto& [from, to] : decoder.replacements) {
    text = ReplaceAll(text, from, to);
  }
  if (decoder.byte_level) return ReadByteLevel(text);
  if (const auto byte = ReadFallbackByte(text); byte && decoder.byte_fallback) {
    text = *byte;
  }
  return text;
}

// transformers makes an added token of each special token that is not one yet.
void AddConfiguredSpecialTokens(const TokenizerConfig& config,
                                std::vector<AddedTokenSpec>& added) {
  absl::flat_hash_map<absl::string_view, size_t> known;
  for (size_t i = 0; i < added.size(); ++i) known[ToAbsl(added[i].content)] = i;
  const auto add = [&](const std::string& content) {
    if (!known.contains(content)) added.push_back({.content = content});
  };
  for (const auto& [role, content] : config.special_tokens) add(content);
  std::ranges::for_each(config.additional_special_tokens, add);
}

}  // namespace

void TokenizerPipeline::SetToken(int32_t id, std::string_view spelling,
                                 bool special) {
  if (id >= std::ssize(tokens)) tokens.resize(id + 1);
  const std::string bytes = DecodeSpelling(decoder, spelling);
  tokens[id] = {.offset = token_text.size(),
                .spelling_size = static_cast<uint32_t>(spelling.size()),
                .bytes_size = static_cast<uint32_t>(bytes.size()),
                .special = special};
  token_text.append(spelling).append(bytes);
}

// As in `tokenizers`, the id is the vocabulary's or the next free one, whatever
// the file says.
absl::Status TokenizerPipeline::AddToken(const AddedTokenSpec& added,
                                         int32_t& next_id) {
  if (added.content.empty()) return absl::OkStatus();
  const auto [entry, is_new] =
      added_ids.try_emplace(std::string(added.content), kNoToken);
  if (is_new) entry->second = model.Find(added.content);
  if (entry->second == kNoToken) entry->second = next_id++;
  AddedToken token = added.token;
  token.id = entry->second;
  next_id = std::max(next_id, token.id + 1);
  if (added.normalized) {
    QUIRE_ASSIGN_OR_RETURN(const auto text,
                           Normalize(normalizer, added.content));
    added_as_normalized.Add(text, token);
    SetToken(token.id, text, added.special);
  } else {
    added_as_written.Add(added.content, token);
    SetToken(token.id, added.content, added.special);
  }
  return absl::OkStatus();
}

absl::Status TokenizerPipeline::Init(TokenizerSpec spec) {
  normalizer = std::move(spec.normalizer);
  pre_tokenizer = std::move(spec.pre_tokenizer);
  prefix_ids = std::move(spec.prefix_ids);
  suffix_ids = std::move(spec.suffix_ids);
  decoder = std::move(spec.decoder);
  QUIRE_RETURN_IF_ERROR(model.Init(spec.model));
  tokens.reserve(spec.model.vocabulary.size() + spec.added_tokens.size());
  for (const auto& [spelling, id] : spec.model.vocabulary) {
    SetToken(id, spelling, /*special=*/false);
  }
  auto next_id = static_cast<int32_t>(spec.model.vocabulary.size());
  for (const AddedTokenSpec& added : spec.added_tokens) {
    QUIRE_RETURN_IF_ERROR(AddToken(added, next_id));
  }
  return absl::OkStatus();
}

absl::Status TokenizerPipeline::EncodeBetweenAddedTokens(
    std::string_view text, bool starts_input, std::vector<int32_t>& ids) const {
  QUIRE_ASSIGN_OR_RETURN(const auto normalized, Normalize(normalizer, text));
  for (const TextSegment& segment : added_as_normalized.Split(normalized)) {
    if (segment.id != kNoToken) {
      ids.push_back(segment.id);
      continue;
    }
    const bool first = starts_input && segment.text.data() == normalized.data();
    QUIRE_ASSIGN_OR_RETURN(const Words split,
                           PreTokenize(pre_tokenizer, segment.text, first));
    model.Encode(split.words, ids);
  }
  return absl::OkStatus();
}

Tokenizer::Tokenizer(std::unique_ptr<TokenizerPipeline> pipeline,
                     TokenizerConfig config)
    : pipeline_(std::move(pipeline)), config_(std::move(config)) {
  for (const auto& [role, spelling] : config_.special_tokens) {
    if (role == "bos_token") bos_id_ = FindToken(spelling);
    if (role == "eos_token") eos_id_ = FindToken(spelling);
  }
}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::string& model_folder) {
  const std::string path = model_folder + "/tokenizer.json";
  QUIRE_ASSIGN_OR_RETURN(const std::string json, ReadTextFile(path));
  QUIRE_ASSIGN_OR_RETURN(auto config, TokenizerConfig::Load(model_folder));
  auto tokenizer = FromJson(json, std::move(config));
  QUIRE_RETURN_IF_ERROR(Annotate(tokenizer.status(), path));
  return tokenizer;
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::FromJson(
    std::string_view tokenizer_json, TokenizerConfig config) {
  QUIRE_ASSIGN_OR_RETURN(TokenizerSpec spec,
                         ParseTokenizerSpec(tokenizer_json, config.json));
  AddConfiguredSpecialTokens(config, spec.added_tokens);
  auto pipeline = std::make_unique<TokenizerPipeline>();
  QUIRE_RETURN_IF_ERROR(pipeline->Init(std::move(spec)));
  return std::unique_ptr<Tokenizer>(
      new Tokenizer(std::move(pipeline), std::move(config)));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(
    std::string_view text, bool add_special_tokens) const {
  if (text.size() >= kMaxTextBytes) {
    return InvalidArgument("the text has ", text.size(),
                           " bytes; it must have fewer than ", kMaxTextBytes);
  }
  if (!IsValidUtf8(text)) return InvalidArgument("the text is not valid UTF-8");
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = pipeline_->prefix_ids;
  for (const TextSegment& segment : pipeline_->added_as_written.Split(text)) {
    if (segment.id != kNoToken) {
      ids.push_back(segment.id);
    } else {
      QUIRE_RETURN_IF_ERROR(pipeline_->EncodeBetweenAddedTokens(
          segment.text, segment.text.data() == text.data(), ids));
    }
  }
  if (add_special_tokens) {
    ids.insert(ids.end(), pipeline_->suffix_ids.begin(),
               pipeline_->suffix_ids.end());
  }
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids,
                              bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {}, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.Push(id);
  text += detokenizer.Finish();
  return text;
}

std::string_view Tokenizer::TokenBytes(int32_t id) const {
  const auto token = pipeline_->At(id);
  return std::string_view(pipeline_->token_text)
      .substr(token.offset + token.spelling_size, token.bytes_size);
}

std::string_view Tokenizer::TokenSpelling(int32_t id) const {
  const auto token = pipeline_->At(id);
  return std::string_view(pipeline_->token_text)
      .substr(token.offset, token.spelling_size);
}

std::optional<int32_t> Tokenizer::FindToken(std::string_view spelling) const {
  const auto added = pipeline_->added_ids.find(ToAbsl(spelling));
  if (added != pipeline_->added_ids.end()) return added->second;
  const int32_t id = pipeline_->model.Find(spelling);
  return id == kNoToken ? std::nullopt : std::optional(id);
}

bool Tokenizer::IsSpecial(int32_t id) const {
  return pipeline_->At(id).special;
}

int32_t Tokenizer::vocab_size() const {
  return static_cast<int32_t>(pipeline_->tokens.size());
}

bool Tokenizer::strips_leading_space() const {
  return pipeline_->decoder.strip_leading_space;
}

}  // namespace quire
