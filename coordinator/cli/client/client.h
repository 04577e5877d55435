// `quire generate` and `quire chat`. Replies stream to stdout; reasoning,
// prompts and statistics go to stderr.

#ifndef QUIRE_COORDINATOR_CLI_CLIENT_CLIENT_H_
#define QUIRE_COORDINATOR_CLI_CLIENT_CLIENT_H_

#include "absl/status/status.h"
#include "coordinator/cli/flags.h"

namespace quire {

absl::Status RunGenerate(const ClientFlags& flags);
absl::Status RunChat(const ClientFlags& flags);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_CLIENT_CLIENT_H_
