#include "common/hub/hub.h"

#include <fcntl.h>
#include <glog/logging.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/adapter/adapter.h"
#include "common/checkpoint.h"
#include "common/file.h"
#include "common/hub/download.h"
#include "common/json_field.h"
#include "common/status.h"

namespace quire {
namespace {

namespace fs = std::filesystem;

constexpr std::array kOptionalFiles = {
    "generation_config.json",  "tokenizer.json",      "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json"};

bool IsHex(std::string_view text, size_t length) {
  return text.size() == length &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}
bool IsCommit(std::string_view text) { return IsHex(text, 40); }

bool IsPlainName(std::string_view name) {
  return !name.empty() && name.size() <= 128 && name.front() != '.' &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
         });
}

bool IsHubName(std::string_view name) {
  const size_t slash = name.find('/');
  return IsPlainName(name.substr(0, slash)) &&
         (slash == std::string_view::npos ||
          IsPlainName(name.substr(slash + 1)));
}

absl::Status MakeParent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error) return absl::OkStatus();
  return absl::FailedPreconditionError(
      Concat("cannot create ", path.parent_path().string(), ": ",
             error.message(), "; set HF_HOME to a writable folder"));
}

// One revision of one repository, and its place in the cache.
class Snapshot {
 public:
  Snapshot(const ModelQuery& query, const HubOptions& options)
      : options_(options),
        http_(options.http),
        repo_(query.name),
        revision_(query.revision.empty() ? "main" : query.revision),
        cache_name_("models--" + absl::StrReplaceAll(repo_, {{"/", "--"}})),
        root_(fs::absolute(options.cache_dir) / cache_name_) {}

  // Finds the commit, from the Hub or failing that from the cache.
  absl::Status Resolve(const std::string& config_file);

  fs::path folder() const { return root_ / "snapshots" / commit_; }
  bool Has(const std::string& file) const {
    return listing_ ? listing_->contains(file) : PathExists(folder() / file);
  }
  absl::Status Fetch(const std::string& file);

  // Points the revision at this commit, for use offline. A read-only cache is
  // left as it is.
  void Remember() const;

 private:
  absl::Status AskHub();
  std::string CachedCommit() const;
  absl::Status HubError(int status) const;
  absl::StatusOr<Download> Describe(const std::string& file);
  absl::Status DownloadOnce(const Download& download);

  const HubOptions& options_;
  HttpClient http_;
  std::string repo_;
  std::string revision_;
  std::string cache_name_;
  fs::path root_;
  std::string commit_;
  std::optional<std::set<std::string>> listing_;  // Absent without the Hub.
};

absl::Status Snapshot::Resolve(const std::string& config_file) {
  if (!StaysInFolder(revision_)) {
    return InvalidArgument(ToJsonString(revision_), " is not a revision");
  }
  absl::Status status = options_.offline
                            ? absl::UnavailableError("HF_HUB_OFFLINE is set")
                            : AskHub();
  if (status.ok()) return status;
  commit_ = CachedCommit();
  if (commit_.empty() || !Has(config_file)) {
    if (!absl::IsUnavailable(status)) return status;
    return Annotate(status,
                    Concat("not a folder, not cached in ", options_.cache_dir,
                           ", and the Hub is out of reach"));
  }
  LOG_IF(WARNING, !options_.offline)
      << "Using the cached copy of " << repo_ << ": " << status.message();
  return absl::OkStatus();
}

absl::Status Snapshot::AskHub() {
  const std::string url = Concat(options_.endpoint, "/api/models/", repo_,
                                 "/revision/", EscapeUrl(revision_));
  std::string body;
  if (!CachedCommit().empty())
    http_.SetStallSeconds(options_.update_check_seconds);
  const absl::StatusOr<int> status = http_.Get(url, body);
  http_.SetStallSeconds(options_.http.stall_seconds);
  QUIRE_RETURN_IF_ERROR(status.status());
  if (*status != 200) return HubError(*status);
  const auto info = JsonField::ParseObject(body);
  QUIRE_RETURN_IF_ERROR(Annotate(info.status(), url));
  commit_ = (*info)["sha"].String();
  if (!IsCommit(commit_)) (*info)["sha"].Fail("is not a commit");
  std::set<std::string> files;
  for (const JsonField& file : (*info)["siblings"].Items()) {
    files.insert(file["rfilename"].String());
  }
  QUIRE_RETURN_IF_ERROR(Annotate(info->status(), url));
  listing_ = std::move(files);
  return absl::OkStatus();
}

std::string Snapshot::CachedCommit() const {
  if (IsCommit(revision_)) return revision_;
  std::string commit = ReadTextFile(root_ / "refs" / revision_).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsCommit(commit) ? commit : "";
}

absl::Status Snapshot::HubError(int status) const {
  const std::string code = http_.Header("X-Error-Code");
  if (code == "GatedRepo") {
    return absl::PermissionDeniedError(
        Concat("it is gated: accept its terms at ", options_.endpoint, "/",
               repo_, " and set HF_TOKEN"));
  }
  if (code == "RevisionNotFound") {
    return absl::NotFoundError(Concat("the Hub has no revision ", revision_));
  }
  if (code == "EntryNotFound")
    return absl::NotFoundError("the Hub has no such file");
  if (status == 401 || status == 403 || status == 404) {
    return absl::NotFoundError(Concat(
        "there is no such folder, and ", options_.endpoint, " answered ",
        status, ": check the name, and set HF_TOKEN if the model is private"));
  }
  return absl::UnavailableError(
      Concat(options_.endpoint, " answered ", status));
}

absl::StatusOr<Download> Snapshot::Describe(const std::string& file) {
  Download download{.url = Concat(options_.endpoint, "/", repo_, "/resolve/",
                                  commit_, "/", EscapeUrl(file, "/")),
                    .label = options_.show_progress ? file : "",
                    .retry_pause = options_.retry_pause};
  // Redirects within the Hub lead to the metadata. Others lead to storage.
  std::string url = download.url;
  int status = 0;
  for (int hops = 0; hops < 10 && url.starts_with(options_.endpoint + "/");
       ++hops) {
    QUIRE_ASSIGN_OR_RETURN(status, http_.Head(url));
    url = http_.Header("X-Linked-Size").empty() ? http_.RedirectUrl() : "";
  }
  if (status >= 400) return HubError(status);

  std::string etag = http_.Header("X-Linked-Etag");
  if (etag.empty()) etag = http_.Header("ETag");
  etag = absl::StrReplaceAll(absl::StripPrefix(etag, "W/"), {{"\"", ""}});
  std::string size = http_.Header("X-Linked-Size");
  if (size.empty() && status == 200) size = http_.Header("Content-Length");
  if (!IsPlainName(etag) || !absl::SimpleAtoi(size, &download.size) ||
      download.size < 0) {
    return absl::FailedPreconditionError(
        Concat(download.url, " came without a usable ETag and size"));
  }
  download.path = root_ / "blobs" / etag;
  if (IsHex(etag, 64)) download.sha256 = etag;
  return download;
}

// Other processes, huggingface_hub among them, take the same lock.
absl::Status Snapshot::DownloadOnce(const Download& download) {
  const std::string lock_path = root_.parent_path() / ".locks" / cache_name_ /
                                (fs::path(download.path).filename() += ".lock");
  QUIRE_RETURN_IF_ERROR(MakeParent(lock_path));
  QUIRE_RETURN_IF_ERROR(MakeParent(download.path));
  const int lock = open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) return FileError("create", lock_path);
  const absl::Cleanup unlocker = [lock] { close(lock); };
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    LOG(INFO) << "Waiting for another process to download " << download.url;
    flock(lock, LOCK_EX);
  }
  return PathExists(download.path) ? absl::OkStatus()
                                   : DownloadFile(http_, download);
}

absl::Status Snapshot::Fetch(const std::string& file) {
  const fs::path link = folder() / file;
  if (PathExists(link)) return absl::OkStatus();
  if (!Has(file)) {
    return absl::NotFoundError(
        Concat(file, listing_ ? " is not in the repository"
                              : " is not cached, and the Hub is out of reach"));
  }
  const auto download = Describe(file);
  QUIRE_RETURN_IF_ERROR(Annotate(download.status(), file));
  QUIRE_RETURN_IF_ERROR(DownloadOnce(*download));
  QUIRE_RETURN_IF_ERROR(MakeParent(link));
  // A link whose blob was deleted is whole again by now.
  const fs::path blob =
      fs::path(download->path).lexically_relative(link.parent_path());
  if (symlink(blob.c_str(), link.c_str()) == 0 || PathExists(link))
    return absl::OkStatus();
  // Some file systems have no symbolic links.
  if (rename(download->path.c_str(), link.c_str()) == 0)
    return absl::OkStatus();
  return FileError("create", link.string());
}

void Snapshot::Remember() const {
  if (CachedCommit() == commit_) return;
  const std::string ref = root_ / "refs" / revision_;
  const std::string temporary = Concat(ref, ".", getpid());
  if (!MakeParent(ref).ok()) return;
  if ((std::ofstream(temporary) << commit_ << std::flush).good()) {
    rename(temporary.c_str(), ref.c_str());
  }
}

absl::Status FetchWeights(Snapshot& snapshot) {
  const std::string index(kWeightIndexFile);
  if (!snapshot.Has(index)) return snapshot.Fetch(std::string(kWeightsFile));
  QUIRE_RETURN_IF_ERROR(snapshot.Fetch(index));
  QUIRE_ASSIGN_OR_RETURN(const ShardMap shards,
                         ReadWeightIndex(snapshot.folder() / index));
  for (const auto& [shard, tensors] : shards) {
    QUIRE_RETURN_IF_ERROR(snapshot.Fetch(shard));
  }
  return absl::OkStatus();
}

absl::Status FetchSmallFiles(Snapshot& snapshot) {
  QUIRE_RETURN_IF_ERROR(snapshot.Resolve("config.json"));
  QUIRE_RETURN_IF_ERROR(snapshot.Fetch("config.json"));
  for (const char* file : kOptionalFiles) {
    if (snapshot.Has(file)) QUIRE_RETURN_IF_ERROR(snapshot.Fetch(file));
  }
  return absl::OkStatus();
}

absl::Status FetchAdapterFiles(Snapshot& snapshot) {
  const std::string weights = kAdapterWeightsName;
  QUIRE_RETURN_IF_ERROR(snapshot.Resolve(kAdapterConfigName));
  QUIRE_RETURN_IF_ERROR(snapshot.Fetch(kAdapterConfigName));
  if (!snapshot.Has(weights) && snapshot.Has("adapter_model.bin")) {
    return InvalidArgument(
        "adapter_model.bin is a pickle, which is never read; load it with "
        "PEFT, and save it as safetensors");
  }
  return snapshot.Fetch(weights);
}

absl::Status NoSuchFolder(const std::string& name) {
  return absl::NotFoundError(
      Concat(ToJsonString(name),
             " is neither a folder nor a Hub name such as OWNER/NAME"));
}

}  // namespace

absl::StatusOr<std::string> FetchModel(const ModelQuery& query,
                                       const HubOptions& options) {
  std::error_code error;
  if (fs::is_directory(query.name, error)) {
    if (query.inspect) QUIRE_RETURN_IF_ERROR(query.inspect(query.name));
    return query.name;
  }
  if (PathExists(query.name)) {
    return InvalidArgument(query.name,
                           " is a file; give the folder that holds config.json "
                           "and the safetensors weights");
  }
  if (!IsHubName(query.name)) return NoSuchFolder(query.name);
  Snapshot snapshot(query, options);
  QUIRE_RETURN_IF_ERROR(Annotate(FetchSmallFiles(snapshot), query.name));
  if (query.inspect) QUIRE_RETURN_IF_ERROR(query.inspect(snapshot.folder()));
  if (query.weights) {
    QUIRE_RETURN_IF_ERROR(Annotate(FetchWeights(snapshot), query.name));
  }
  snapshot.Remember();
  return snapshot.folder().string();
}

absl::StatusOr<std::string> FetchAdapter(const std::string& name,
                                         const HubOptions& options) {
  if (PathExists(name)) return name;
  if (!IsHubName(name)) return NoSuchFolder(name);
  Snapshot snapshot({.name = name}, options);
  QUIRE_RETURN_IF_ERROR(Annotate(FetchAdapterFiles(snapshot), name));
  snapshot.Remember();
  return snapshot.folder().string();
}

}  // namespace quire
