#include "coordinator/api/http/logprobs_writer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/status.h"
#include "coordinator/text/utf8.h"

namespace quire {
namespace {

// JSON has no infinity. The floor is vLLM's.
float Finite(float logprob) {
  constexpr float kFloor = -9999;
  return logprob > kFloor ? std::min(logprob, 0.0F) : kFloor;
}

}  // namespace

std::string LogprobsWriter::Name(int32_t token) const {
  return as_ids_ ? Concat("token_id:", token)
                 : RepairUtf8(tokenizer_.TokenBytes(token));
}

// The chosen token is always there. Where tokens share a name, the likeliest
// keeps it.
void LogprobsWriter::WriteAlternatives(const PositionLogprobs& position,
                                       JsonWriter& json) const {
  std::vector<std::string> written;
  const auto write = [&](TokenLogprob entry) {
    std::string name = Name(entry.token);
    if (std::find(written.begin(), written.end(), name) != written.end())
      return;
    json.Key(name).Float(Finite(entry.logprob));
    written.push_back(std::move(name));
  };
  json.BeginObject();
  for (const TokenLogprob entry : position.top) write(entry);
  write(position.chosen);
  json.EndObject();
}

void LogprobsWriter::WriteCompletion(
    const GenerationReader::PromptInfo* echoed,
    std::span<const PositionLogprobs> positions, int64_t& text_offset,
    JsonWriter& json) const {
  std::vector<std::string> names;
  std::vector<const PositionLogprobs*> scores;  // Null where there is none.
  if (echoed != nullptr) {
    const std::vector<PositionLogprobs>& known = echoed->output.logprobs;
    for (size_t i = 0; i < echoed->tokens.size(); ++i) {
      names.push_back(Name(echoed->tokens[i]));
      scores.push_back(i > 0 && i <= known.size() ? &known[i - 1] : nullptr);
    }
  }
  for (const PositionLogprobs& position : positions) {
    names.push_back(Name(position.chosen.token));
    scores.push_back(&position);
  }

  json.BeginObject().Key("tokens").BeginArray();
  for (const std::string& name : names) json.String(name);
  json.EndArray().Key("text_offset").BeginArray();
  for (const std::string& name : names) {
    json.Int(text_offset);
    text_offset += static_cast<int64_t>(CountCodePoints(name));
  }
  json.EndArray().Key("token_logprobs").BeginArray();
  for (const PositionLogprobs* score : scores) {
    score != nullptr ? json.Float(Finite(score->chosen.logprob)) : json.Null();
  }
  json.EndArray().Key("top_logprobs").BeginArray();
  for (const PositionLogprobs* score : scores) {
    if (score != nullptr) {
      WriteAlternatives(*score, json);
    } else {
      json.Null();
    }
  }
  json.EndArray().EndObject();
}

void LogprobsWriter::WriteChatMembers(TokenLogprob entry,
                                      JsonWriter& json) const {
  json.Key("token").String(Name(entry.token));
  json.Key("logprob").Float(Finite(entry.logprob));
  json.Key("bytes").BeginArray();
  for (const unsigned char byte : tokenizer_.TokenBytes(entry.token)) {
    json.Int(byte);
  }
  json.EndArray();
}

void LogprobsWriter::WriteChat(std::span<const PositionLogprobs> positions,
                               JsonWriter& json) const {
  json.BeginObject().Key("content").BeginArray();
  for (const PositionLogprobs& position : positions) {
    WriteChatMembers(position.chosen, json.BeginObject());
    json.Key("top_logprobs").BeginArray();
    for (const TokenLogprob entry : position.top) {
      WriteChatMembers(entry, json.BeginObject());
      json.EndObject();
    }
    json.EndArray().EndObject();
  }
  json.EndArray().EndObject();
}

void LogprobsWriter::WriteRanked(TokenLogprob entry, int32_t rank,
                                 JsonWriter& json) const {
  json.Key(std::to_string(entry.token)).BeginObject();
  json.Key("logprob").Float(Finite(entry.logprob)).Key("rank").Int(rank);
  json.Key("decoded_token").String(Name(entry.token)).EndObject();
}

void LogprobsWriter::WritePrompt(std::span<const PositionLogprobs> positions,
                                 JsonWriter& json) const {
  json.BeginArray().Null();
  for (const PositionLogprobs& position : positions) {
    WriteRanked(position.chosen, position.rank, json.BeginObject());
    int32_t rank = 0;
    for (const TokenLogprob entry : position.top) {
      ++rank;
      if (entry.token != position.chosen.token) WriteRanked(entry, rank, json);
    }
    json.EndObject();
  }
  json.EndArray();
}

}  // namespace quire
