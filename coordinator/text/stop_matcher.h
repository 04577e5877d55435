// Finds stop strings in streamed text.

#ifndef QUIRE_COORDINATOR_TEXT_STOP_MATCHER_H_
#define QUIRE_COORDINATOR_TEXT_STOP_MATCHER_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

// The text ends at the first stop string to be completed, or at the one listed
// first if several end together. The result does not depend on chunking, and
// valid UTF-8 in gives valid UTF-8 out.
class StopMatcher {
 public:
  // Empty stop strings are ignored. With `include_stop_in_output` the match is
  // part of the output and nothing is ever held back.
  StopMatcher(std::span<const std::string> stops, bool include_stop_in_output);

  // Returns the text that is safe to show, holding back only what may begin a
  // stop string. Check stopped() afterwards; once it is true, input is dropped.
  // While `may_stop` is false (below min_tokens), matches that end in `text`
  // are passed over.
  std::string Push(std::string_view text, bool may_stop = true);
  // Releases what was held back, when the reply ends for another reason.
  std::string Finish();

  bool stopped() const { return matched_ >= 0; }
  // The stop string that matched. Requires stopped().
  const std::string& matched() const { return stops_[matched_].text; }

 private:
  // Knuth-Morris-Pratt state for one stop string.
  struct Stop {
    std::string text;
    std::vector<uint32_t> borders;
    size_t progress = 0;

    bool Advance(char byte);
  };

  std::vector<Stop> stops_;
  bool include_stop_in_output_;
  std::string held_;
  int matched_ = -1;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_TEXT_STOP_MATCHER_H_
