// Shared by the tests of common/, the Hub client and the command line.

#ifndef QUIRE_TESTS_UNIT_COMMON_TEST_SUPPORT_H_
#define QUIRE_TESTS_UNIT_COMMON_TEST_SUPPORT_H_

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace quire {

inline testing::AssertionResult FailsWith(const absl::Status& status,
                                          std::string_view part) {
  if (std::string(status.message()).find(part) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "expected an error with \"" << part << "\", but got " << status;
}

// A new folder that is deleted with this object.
class ScratchFolder {
 public:
  ScratchFolder() { EXPECT_NE(mkdtemp(path_.data()), nullptr); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }

  // Returns the file's path.
  std::string Write(const std::string& name, std::string_view bytes) const {
    const std::filesystem::path file = std::filesystem::path(path_) / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

 private:
  std::string path_ = testing::TempDir() + "quire-XXXXXX";
};

// Sets a variable, or with null unsets it, for the life of this object.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    Set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { Set(old_.empty() ? nullptr : old_.c_str()); }

 private:
  void Set(const char* value) {
    value == nullptr ? unsetenv(name_) : setenv(name_, value, 1);
  }

  const char* name_;
  std::string old_;
};

}  // namespace quire

#endif  // QUIRE_TESTS_UNIT_COMMON_TEST_SUPPORT_H_
