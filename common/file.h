// Reading files. Errors name the path; a missing file is NOT_FOUND.

#ifndef QUIRE_COMMON_FILE_H_
#define QUIRE_COMMON_FILE_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// Returns a text file as UTF-8, without its byte order mark. UTF-16 with a
// mark is converted. Line endings are kept. Pipes work too.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<const void> mapping;  // Keeps `bytes` valid.
};

absl::StatusOr<MappedFile> MapFile(const std::string& path);

// Follows symbolic links.
bool PathExists(const std::string& path);

// Whether `name`, appended to a folder's path, names something inside it.
bool StaysInFolder(std::string_view name);

// Describes errno, as in "cannot open PATH: Permission denied".
absl::Status FileError(std::string_view action, std::string_view path);

}  // namespace quire

#endif  // QUIRE_COMMON_FILE_H_
