// `quire adapters`, a client of the Admin service.

#ifndef QUIRE_COORDINATOR_CLI_CLIENT_ADAPTERS_H_
#define QUIRE_COORDINATOR_CLI_CLIENT_ADAPTERS_H_

#include "absl/status/status.h"
#include "coordinator/cli/flags.h"

namespace quire {

absl::Status RunAdapters(const AdaptersFlags& flags);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_CLI_CLIENT_ADAPTERS_H_
