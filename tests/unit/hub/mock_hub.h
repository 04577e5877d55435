// A Hugging Face Hub on loopback, with one repository and a separate store for
// its weights, as the real one has.

#ifndef QUIRE_TESTS_UNIT_HUB_MOCK_HUB_H_
#define QUIRE_TESTS_UNIT_HUB_MOCK_HUB_H_

#include <netinet/in.h>
#include <openssl/sha.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace quire {

// Answers one request on each connection, with the bytes that `reply` returns.
class LoopbackServer {
 public:
  explicit LoopbackServer(std::function<std::string(const std::string&)> reply)
      : reply_(std::move(reply)) {
    sockaddr_in address{.sin_family = AF_INET,
                        .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(listener_, generic, size) != 0 || listen(listener_, 16) != 0)
      std::abort();
    getsockname(listener_, generic, &size);
    url_ = Concat("http://127.0.0.1:", ntohs(address.sin_port));
    thread_ = std::thread([this] { Serve(); });
  }
  ~LoopbackServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& url() const { return url_; }

 private:
  void Serve() {
    for (int peer = 0; (peer = accept(listener_, nullptr, nullptr)) >= 0;
         close(peer)) {
      std::string request;
      for (char c = 0;
           !request.ends_with("\r\n\r\n") && read(peer, &c, 1) == 1;)
        request += c;
      const std::string reply = reply_(request);
      send(peer, reply.data(), reply.size(), MSG_NOSIGNAL);
    }
  }

  std::function<std::string(const std::string&)> reply_;
  int listener_ = socket(AF_INET, SOCK_STREAM, 0);
  std::string url_;
  std::thread thread_;
};

inline std::string Sha256Hex(const std::string& bytes) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
         digest.data());
  return absl::BytesToHexString(std::string(digest.begin(), digest.end()));
}

// Change its members only between fetches.
struct MockHub {
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files;
  std::string refusal;  // A status line and headers to answer everything with.
  size_t store_cuts_after = std::string::npos;
  bool store_ignores_range = false;
  bool store_corrupts = false;
  std::string hub_log;  // Every request, whole.
  std::string store_log;

  static std::string Reply(const std::string& head,
                           const std::string& body = "") {
    return Concat("HTTP/1.1 ", head,
                  "\r\nConnection: close\r\nContent-Length: ", body.size(),
                  "\r\n\r\n", body);
  }

  static std::string Path(const std::string& request) {
    return std::vector<std::string>(absl::StrSplit(request, ' ')).at(1);
  }

  std::string AnswerAsHub(const std::string& request) {
    hub_log += request;
    if (!refusal.empty()) return Reply(refusal);
    const std::string path = Path(request);
    if (path.starts_with("/api/models/org/model/revision/")) {
      const auto sibling = [](std::string* out, const auto& file) {
        *out += Concat(R"({"rfilename":")", file.first, "\"}");
      };
      return Reply("200 OK", Concat(R"({"sha":")", commit, R"(","siblings":[)",
                                    absl::StrJoin(files, ",", sibling), "]}"));
    }
    const std::string name = path.substr(path.find(commit) + commit.size() + 1);
    const std::string& bytes = files.at(name);
    if (name.ends_with(".safetensors")) {
      return Reply(Concat("302 Found\r\nLocation: ", store.url(), "/", name,
                          "\r\nETag: \"other\"\r\nX-Linked-Etag: \"",
                          Sha256Hex(bytes),
                          "\"\r\nX-Linked-Size: ", bytes.size()));
    }
    if (!path.starts_with("/moved"))
      return Reply("307 Moved\r\nLocation: /moved" + path);
    return Reply(
        Concat("200 OK\r\nETag: W/\"", Sha256Hex(bytes).substr(0, 40), "\""),
        bytes);
  }

  std::string AnswerAsStore(const std::string& request) {
    constexpr std::string_view kRange = "Range: bytes=";
    store_log += request;
    std::string bytes = files.at(Path(request).substr(1));
    if (store_corrupts) bytes.back() ^= 1;
    std::string head = "200 OK";
    if (const size_t range = request.find(kRange);
        range != std::string::npos && !store_ignores_range) {
      const size_t first = std::stoul(request.substr(range + kRange.size()));
      head = Concat("206 Partial\r\nContent-Range: bytes ", first, "-",
                    bytes.size() - 1, "/", bytes.size());
      bytes.erase(0, first);
    }
    const std::string reply = Reply(head, bytes);
    return reply.substr(0, reply.size() - bytes.size() +
                               std::min(bytes.size(), store_cuts_after));
  }

  LoopbackServer store{
      [this](const std::string& request) { return AnswerAsStore(request); }};
  LoopbackServer hub{
      [this](const std::string& request) { return AnswerAsHub(request); }};
};

}  // namespace quire

#endif  // QUIRE_TESTS_UNIT_HUB_MOCK_HUB_H_
