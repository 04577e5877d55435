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

std::string LogprobsWriter::Name(int32_t token, const Cursor& cursor) const {
  if (as_ids_) return Concat("token_id:", token);
  std::string bytes = cursor.unfinished;
  bytes += tokenizer_.TokenBytes(token);
  bytes.resize(bytes.size() - IncompleteUtf8Suffix(bytes));
  return RepairUtf8(bytes);
}

void LogprobsWriter::Advance(int32_t token, Cursor& cursor) const {
  cursor.text_offset +=
      static_cast<int64_t>(CountCodePoints(Name(token, cursor)));
  std::string& bytes = cursor.unfinished;
  bytes += tokenizer_.TokenBytes(token);
  bytes.erase(0, bytes.size() - IncompleteUtf8Suffix(bytes));
}

// The chosen token is always there. Where tokens share a name, the likeliest
// keeps it.
void LogprobsWriter::WriteAlternatives(const PositionLogprobs& position,
                                       const Cursor& cursor,
                                       JsonWriter& json) const {
  std::vector<std::string> written;
  const auto write = [&](TokenLogprob entry) {
    std::string name = Name(entry.token, cursor);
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
    std::span<const PositionLogprobs> positions, Cursor& cursor,
    JsonWriter& json) const {
  struct Row {
    int32_t token;
    const PositionLogprobs* score;  // Null where there is none.
    Cursor before;
  };
  std::vector<Row> rows;
  const auto add = [&](int32_t token, const PositionLogprobs* score) {
    rows.push_back({token, score, cursor});
    Advance(token, cursor);
  };
  if (echoed != nullptr) {
    const std::vector<PositionLogprobs>& known = echoed->output.logprobs;
    for (size_t i = 0; i < echoed->tokens.size(); ++i) {
      add(echoed->tokens[i],
          i > 0 && i <= known.size() ? &known[i - 1] : nullptr);
    }
  }
  for (const PositionLogprobs& position : positions) {
    add(position.chosen.token, &position);
  }

  json.BeginObject().Key("tokens").BeginArray();
  for (const Row& row : rows) json.String(Name(row.token, row.before));
  json.EndArray().Key("text_offset").BeginArray();
  for (const Row& row : rows) json.Int(row.before.text_offset);
  json.EndArray().Key("token_logprobs").BeginArray();
  for (const Row& row : rows) {
    row.score != nullptr ? json.Float(Finite(row.score->chosen.logprob))
                         : json.Null();
  }
  json.EndArray().Key("top_logprobs").BeginArray();
  for (const Row& row : rows) {
    if (row.score != nullptr) {
      WriteAlternatives(*row.score, row.before, json);
    } else {
      json.Null();
    }
  }
  json.EndArray().EndObject();
}

void LogprobsWriter::WriteChatMembers(TokenLogprob entry, const Cursor& cursor,
                                      JsonWriter& json) const {
  json.Key("token").String(Name(entry.token, cursor));
  json.Key("logprob").Float(Finite(entry.logprob));
  json.Key("bytes").BeginArray();
  for (const unsigned char byte : tokenizer_.TokenBytes(entry.token)) {
    json.Int(byte);
  }
  json.EndArray();
}

void LogprobsWriter::WriteChat(std::span<const PositionLogprobs> positions,
                               Cursor& cursor, JsonWriter& json) const {
  json.BeginObject().Key("content").BeginArray();
  for (const PositionLogprobs& position : positions) {
    WriteChatMembers(position.chosen, cursor, json.BeginObject());
    json.Key("top_logprobs").BeginArray();
    for (const TokenLogprob entry : position.top) {
      WriteChatMembers(entry, cursor, json.BeginObject());
      json.EndObject();
    }
    json.EndArray().EndObject();
    Advance(position.chosen.token, cursor);
  }
  json.EndArray().EndObject();
}

void LogprobsWriter::WriteRanked(TokenLogprob entry, int32_t rank,
                                 const Cursor& cursor, JsonWriter& json) const {
  json.Key(std::to_string(entry.token)).BeginObject();
  json.Key("logprob").Float(Finite(entry.logprob)).Key("rank").Int(rank);
  json.Key("decoded_token").String(Name(entry.token, cursor)).EndObject();
}

void LogprobsWriter::WritePrompt(const GenerationReader::PromptInfo& prompt,
                                 JsonWriter& json) const {
  Cursor cursor;
  Advance(prompt.tokens.front(), cursor);
  json.BeginArray().Null();
  for (const PositionLogprobs& position : prompt.output.logprobs) {
    WriteRanked(position.chosen, position.rank, cursor, json.BeginObject());
    int32_t rank = 0;
    for (const TokenLogprob entry : position.top) {
      ++rank;
      if (entry.token != position.chosen.token) {
        WriteRanked(entry, rank, cursor, json);
      }
    }
    json.EndObject();
    Advance(position.chosen.token, cursor);
  }
  json.EndArray();
}

}  // namespace quire
