// Reads a PEFT folder, perhaps without leaving another folder.

#ifndef QUIRE_COORDINATOR_ADAPTERS_ADAPTER_FOLDER_H_
#define QUIRE_COORDINATOR_ADAPTERS_ADAPTER_FOLDER_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/step.h"

namespace quire {

// Unless `root` is empty, a relative `folder` starts there, and a folder or
// file that is outside it once links are followed is PERMISSION_DENIED.
absl::StatusOr<AdapterFiles> ReadAdapterFolder(const std::string& folder,
                                               const std::string& root);

// The names of the folders in `root` that have an adapter_config.json.
std::vector<std::string> ListAdapterFolders(const std::string& root);

// Refuses files that are too large, and weights that are a pickle.
absl::Status CheckAdapterFormat(const AdapterFiles& files);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_ADAPTERS_ADAPTER_FOLDER_H_
