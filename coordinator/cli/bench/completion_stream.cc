#include "coordinator/cli/bench/completion_stream.h"

#include "absl/strings/ascii.h"
#include "common/json_field.h"
#include "common/status.h"

namespace quire {

void CompletionStream::Feed(std::string_view bytes, Attempt& attempt) {
  constexpr std::string_view kPrefix = "data:";
  pending_ += bytes;
  std::string_view rest = pending_;
  for (size_t end = rest.find('\n'); end != std::string_view::npos;
       end = rest.find('\n')) {
    if (rest.starts_with(kPrefix)) {
      const std::string_view data =
          rest.substr(kPrefix.size(), end - kPrefix.size());
      OnEvent(ToStd(absl::StripAsciiWhitespace(ToAbsl(data))), attempt);
    }
    rest.remove_prefix(end + 1);
  }
  pending_.erase(0, pending_.size() - rest.size());
}

void CompletionStream::OnEvent(std::string_view data, Attempt& attempt) {
  const auto has = [data](std::string_view key) {
    return data.find(key) != std::string_view::npos;
  };
  if (data == "[DONE]") done_ = true;
  if (has("\"text\"")) attempt.OnOutput();
  if (!has("\"completion_tokens\"") && !has("\"error\"")) return;
  const absl::StatusOr<JsonField> event = JsonField::ParseObject(data);
  if (!event.ok()) {
    attempt.error = std::string(event.status().message());
  } else if ((*event)["error"].present()) {
    attempt.error = (*event)["error"].Dump();
  } else {
    attempt.output_tokens = (*event)["usage"]["completion_tokens"].Integer(
        0, INT32_MAX, attempt.output_tokens);
  }
}

}  // namespace quire
