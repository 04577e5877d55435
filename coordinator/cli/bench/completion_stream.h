#ifndef QUIRE_COORDINATOR_CLI_BENCH_COMPLETION_STREAM_H_
#define QUIRE_COORDINATOR_CLI_BENCH_COMPLETION_STREAM_H_

#include <string>
#include <string_view>

#include "coordinator/cli/bench/load.h"

namespace quire {

// Reads the server-sent events of a streamed /v1/completions reply. To keep up
// with a fast server, it parses only those that may hold usage or an error.
class CompletionStream {
 public:
  // Takes the reply in pieces that may end anywhere.
  void Feed(std::string_view bytes, Attempt& attempt);

  // Whether the closing [DONE] has come.
  bool done() const { return done_; }

 private:
  void OnEvent(std::string_view data, Attempt& attempt);

  std::string pending_;  // The start of a line.
  bool done_ = false;
};

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_BENCH_COMPLETION_STREAM_H_
