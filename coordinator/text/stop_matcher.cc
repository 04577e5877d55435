#include "coordinator/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace quire {

bool StopMatcher::Stop::Advance(char byte) {
  if (progress == text.size()) progress = borders[progress];
  while (progress > 0 && text[progress] != byte) progress = borders[progress];
  if (text[progress] == byte) ++progress;
  return progress == text.size();
}

StopMatcher::StopMatcher(std::span<const std::string> stops,
                         bool include_stop_in_output)
    : include_stop_in_output_(include_stop_in_output) {
  for (const std::string& text : stops) {
    if (text.empty()) continue;
    Stop stop{.text = text, .borders = std::vector<uint32_t>(text.size() + 1)};
    // A string's borders are its progress in matching its own tail.
    for (size_t i = 1; i < text.size(); ++i) {
      stop.Advance(text[i]);
      stop.borders[i + 1] = static_cast<uint32_t>(stop.progress);
    }
    stop.progress = 0;
    stops_.push_back(std::move(stop));
  }
}

std::string StopMatcher::Push(std::string_view text, bool may_stop) {
  if (stopped()) return {};
  if (stops_.empty()) return std::string(text);
  for (const char byte : text) {
    held_ += byte;
    for (size_t i = 0; i < stops_.size(); ++i) {
      if (!stops_[i].Advance(byte) || !may_stop) continue;
      matched_ = static_cast<int>(i);
      if (!include_stop_in_output_) {
        held_.resize(held_.size() - std::min(held_.size(), matched().size()));
      }
      return Finish();
    }
  }
  if (include_stop_in_output_) return Finish();
  size_t hold = 0;
  for (const Stop& stop : stops_) {
    const bool passed_over = stop.progress == stop.text.size();
    hold = std::max<size_t>(hold,
                            passed_over ? stop.borders.back() : stop.progress);
  }
  std::string ready =
      held_.substr(0, held_.size() - std::min(hold, held_.size()));
  held_.erase(0, ready.size());
  return ready;
}

std::string StopMatcher::Finish() { return std::exchange(held_, {}); }

}  // namespace quire
