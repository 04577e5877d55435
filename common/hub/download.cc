#include "common/hub/download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "common/file.h"
#include "common/hub/progress_bar.h"
#include "common/status.h"

namespace quire {
namespace {

constexpr int kMaxFruitlessAttempts = 4;

// A file that only grows, with the digest of what it holds.
class PartialFile {
 public:
  PartialFile(int fd, std::string path) : fd_(fd), path_(std::move(path)) {
    ResetDigest();
  }

  int64_t size() const { return size_; }

  absl::Status AdoptContents() {
    QUIRE_ASSIGN_OR_RETURN(const MappedFile file, MapFile(path_));
    Digest(file.bytes);
    return absl::OkStatus();
  }

  absl::Status Clear() {
    ResetDigest();
    return ftruncate(fd_, 0) == 0 ? absl::OkStatus()
                                  : FileError("truncate", path_);
  }

  absl::Status Append(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = pwrite(fd_, bytes.data(), bytes.size(), size_);
      if (count < 0) return FileError("write", path_);
      Digest(bytes.substr(0, count));
      bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  }

  std::string FinishSha256() {
    std::array<char, 32> digest{};
    EVP_DigestFinal_ex(digest_.get(), reinterpret_cast<uint8_t*>(digest.data()),
                       nullptr);
    return absl::BytesToHexString({digest.data(), digest.size()});
  }

 private:
  void ResetDigest() {
    EVP_DigestInit_ex(digest_.get(), EVP_sha256(), nullptr);
    size_ = 0;
  }
  void Digest(std::string_view bytes) {
    EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
    size_ += static_cast<int64_t>(bytes.size());
  }

  int fd_;
  std::string path_;
  int64_t size_ = 0;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> digest_{EVP_MD_CTX_new(),
                                                             EVP_MD_CTX_free};
};

// UNAVAILABLE means that another attempt may succeed.
absl::Status FetchRest(HttpClient& http, const Download& download,
                       PartialFile& file,
                       std::optional<ProgressBar>& progress) {
  bool first = true;
  const auto sink = [&](int status, std::string_view bytes) {
    // A server that ignores Range sends the whole file.
    if (std::exchange(first, false) && status == 200) {
      QUIRE_RETURN_IF_ERROR(file.Clear());
    }
    if (file.size() + std::ssize(bytes) > download.size) {
      return absl::DataLossError(Concat(download.url, " is longer than the ",
                                        download.size, " bytes announced"));
    }
    QUIRE_RETURN_IF_ERROR(file.Append(bytes));
    if (progress) progress->Update(file.size());
    return absl::OkStatus();
  };
  QUIRE_ASSIGN_OR_RETURN(const int status,
                         http.Get(download.url, file.size(), sink));
  if (file.size() == download.size) return absl::OkStatus();
  const std::string problem =
      Concat(download.url, ": HTTP ", status, " after ", file.size(), " of ",
             download.size, " bytes");
  return status / 100 == 4 && status != 408 && status != 429
             ? absl::FailedPreconditionError(problem)
             : absl::UnavailableError(problem);
}

absl::Status FetchWithRetries(HttpClient& http, const Download& download,
                              PartialFile& file) {
  std::optional<ProgressBar> progress;
  if (!download.label.empty()) progress.emplace(download.label, download.size);
  int64_t furthest = file.size();
  for (int fruitless = 0; file.size() < download.size;) {
    absl::Status status = FetchRest(http, download, file, progress);
    if (!absl::IsUnavailable(status)) return status;
    if (file.size() > furthest) {
      furthest = file.size();
      fruitless = 0;
    } else if (++fruitless == kMaxFruitlessAttempts) {
      return status;
    }
    std::this_thread::sleep_for(download.retry_pause * (1 << fruitless));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DownloadFile(HttpClient& http, const Download& download) {
  const std::string partial = download.path + ".incomplete";
  const int fd = open(partial.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (fd < 0) return FileError("create", partial);
  const absl::Cleanup closer = [fd] { close(fd); };
  PartialFile file(fd, partial);
  QUIRE_RETURN_IF_ERROR(file.AdoptContents());
  // Without a digest, nothing would show that the old bytes are wrong.
  if (file.size() > download.size || download.sha256.empty()) {
    QUIRE_RETURN_IF_ERROR(file.Clear());
  }
  QUIRE_RETURN_IF_ERROR(FetchWithRetries(http, download, file));
  if (!download.sha256.empty() && file.FinishSha256() != download.sha256) {
    unlink(partial.c_str());
    return absl::DataLossError(
        Concat(download.url,
               " arrived with the wrong SHA-256 and was discarded; try again"));
  }
  if (fsync(fd) != 0) return FileError("write", partial);
  if (rename(partial.c_str(), download.path.c_str()) != 0)
    return FileError("rename", partial);
  return absl::OkStatus();
}

}  // namespace quire
