#include "coordinator/text/detokenizer.h"

#include <string_view>
#include <utility>

#include "coordinator/text/utf8.h"

namespace quire {

Detokenizer::Detokenizer(const Tokenizer& tokenizer,
                         std::span<const int32_t> prompt,
                         bool skip_special_tokens)
    : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {
  constexpr size_t kLongestUnfinishedCharacter = 3;
  std::string tail;
  for (auto id = prompt.rbegin();
       id != prompt.rend() && tail.size() < kLongestUnfinishedCharacter; ++id) {
    if (skip_special_tokens && tokenizer.IsSpecial(*id)) continue;
    tail.insert(0, tokenizer.TokenBytes(*id));
  }
  strip_next_space_ = tail.empty() && tokenizer.strips_leading_space();
  unfinished_ = tail.substr(tail.size() - IncompleteUtf8Suffix(tail));
}

std::string Detokenizer::Push(int32_t id) {
  if (skip_special_tokens_ && tokenizer_->IsSpecial(id)) return {};
  std::string_view bytes = tokenizer_->TokenBytes(id);
  if (bytes.empty()) return {};
  if (std::exchange(strip_next_space_, false) && bytes.front() == ' ') {
    bytes.remove_prefix(1);
  }
  unfinished_ += bytes;
  const size_t ready = unfinished_.size() - IncompleteUtf8Suffix(unfinished_);
  std::string text = RepairUtf8(std::string_view(unfinished_).substr(0, ready));
  unfinished_.erase(0, ready);
  return text;
}

std::string Detokenizer::Finish() {
  return RepairUtf8(std::exchange(unfinished_, {}));
}

}  // namespace quire
