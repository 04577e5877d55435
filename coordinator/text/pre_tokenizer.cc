#include "coordinator/text/pre_tokenizer.h"

#include <optional>
#include <utility>

#include "common/status.h"
#include "coordinator/text/strings.h"

namespace quire {
namespace {

// Whether a span extends the word that the span before it belongs to.
bool JoinsPrevious(SplitBehavior behavior, bool previous_matched,
                   bool matched) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return matched && !previous_matched;
    case SplitBehavior::kMergedWithNext:
      return previous_matched && !matched;
    case SplitBehavior::kContiguous:
      return matched == previous_matched;
    default:
      return false;
  }
}

void SplitAtMatches(const SplitWords& stage, std::string_view word,
                    std::span<const std::string_view> matches,
                    std::vector<std::string_view>& out) {
  std::optional<bool> previous_matched;
  const auto add = [&](std::string_view span, bool in_pattern) {
    const bool matched = in_pattern != stage.invert;
    if (matched && stage.behavior == SplitBehavior::kRemoved) return;
    if (previous_matched.has_value() &&
        JoinsPrevious(stage.behavior, *previous_matched, matched)) {
      out.back() = {out.back().data(), out.back().size() + span.size()};
    } else {
      out.push_back(span);
    }
    previous_matched = matched;
  };
  for (const std::string_view match : matches) {
    const size_t gap = match.data() - word.data();
    if (gap > 0) add(word.substr(0, gap), false);
    add(match, true);
    word.remove_prefix(gap + match.size());
  }
  if (!word.empty()) add(word, false);
}

absl::Status Split(const SplitWords& stage,
                   std::vector<std::string_view>& words) {
  std::vector<std::string_view> result;
  std::vector<std::string_view> matches;
  for (const std::string_view word : words) {
    QUIRE_RETURN_IF_ERROR(stage.pattern.FindAll(word, matches));
    SplitAtMatches(stage, word, matches, result);
  }
  std::erase(result, std::string_view());
  words = std::move(result);
  return absl::OkStatus();
}

void Mark(const MarkSpaces& stage, const char* input_start, Words& result) {
  for (std::string_view& word : result.words) {
    std::string marked = ReplaceAll(word, " ", stage.marker);
    const bool prepend =
        stage.prepend == PrependScheme::kAlways ||
        (stage.prepend == PrependScheme::kFirst && word.data() == input_start);
    if (prepend && !marked.starts_with(stage.marker)) {
      marked.insert(0, stage.marker);
    }
    word = result.rewritten.emplace_front(std::move(marked));
  }
}

}  // namespace

absl::StatusOr<Words> PreTokenize(std::span<const PreTokenizerStage> stages,
                                  std::string_view text, bool starts_input) {
  Words result;
  if (!text.empty()) result.words.push_back(text);
  for (const PreTokenizerStage& stage : stages) {
    if (const auto* split = std::get_if<SplitWords>(&stage)) {
      QUIRE_RETURN_IF_ERROR(Split(*split, result.words));
    } else {
      Mark(std::get<MarkSpaces>(stage), starts_input ? text.data() : nullptr,
           result);
    }
  }
  return result;
}

}  // namespace quire
