// The only file that includes Boost, which is slow to compile.

#include "coordinator/api/http/transport.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

// Boost 1.74 uses std::exchange without including <utility>, so it comes last.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>

#include "common/status.h"
#include "coordinator/api/task_pool.h"

namespace quire {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr auto kSweepInterval = std::chrono::milliseconds(100);
// Closing with unread input would reset the connection, and the client might
// lose our reply. So input is read and dropped for this long first.
constexpr double kLingerSeconds = 10;
constexpr double kStopSeconds = 2;
constexpr size_t kReadBytes = size_t{16} << 10;
constexpr Clock::time_point kNever = Clock::time_point::max();

Clock::time_point After(double seconds) {
  constexpr double kYear = 365 * 86400.0;
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(
             std::chrono::duration<double>(std::min(seconds, kYear)));
}

struct Settings {
  HttpOptions options;
  int64_t max_body_bytes;
  RequestHandler& handler;
  std::optional<asio::ssl::context> tls;
};

class Connection;

// One thread, and the connections that only it touches.
class Loop {
 public:
  explicit Loop(Settings& settings) : settings_(settings) {}

  asio::io_context& context() { return context_; }
  Settings& settings() { return settings_; }
  bool stopping() const { return stop_deadline_ != kNever; }
  void Forget(const std::shared_ptr<Connection>& connection) {
    connections_.erase(connection);
  }

  // Any thread may call these.
  void Start();
  void Adopt(int socket, tcp protocol);
  void Wake(const std::weak_ptr<Connection>& connection);
  void RequestStop();
  void Join() { thread_.join(); }

 private:
  // Enforces every deadline, so that a write need not touch a timer.
  void Sweep();
  void PollWoken();

  Settings& settings_;
  asio::io_context context_{1};
  asio::steady_timer sweep_timer_{context_};
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  Clock::time_point stop_deadline_ = kNever;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Connection>> woken_;  // Guarded by mutex_.
  std::thread thread_;
};

// A read is pending even while a request waits or runs, which is how a client
// that leaves is noticed at once.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Loop& loop, tcp::socket socket)
      : loop_(loop), settings_(loop.settings()), socket_(std::move(socket)) {}

  void Start() {
    Enter(Phase::kHeaders, settings_.options.header_timeout_seconds);
    if (!settings_.tls) return Read();
    tls_.emplace(socket_, *settings_.tls);
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [self = shared_from_this()](error_code error) {
                            error ? self->Close() : self->Read();
                          });
  }

  void OnWake() {
    woken_ = true;
    Advance();
  }

  void CheckDeadlines(Clock::time_point now) {
    if (now > write_deadline_) return Close();
    if (loop_.stopping() && !source_ && sending_.empty()) return Close();
    if (now <= read_deadline_) return;
    if (!parser_) return Close();
    Refuse(408, "the request took too long to arrive");
    Advance();
  }

  void Close() {
    if (phase_ == Phase::kClosed) return;
    phase_ = Phase::kClosed;
    source_.reset();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    loop_.Forget(shared_from_this());
  }

 private:
  enum class Phase { kIdle, kHeaders, kBody, kReplying, kClosing, kClosed };

  void Enter(Phase phase, std::optional<double> timeout_seconds) {
    phase_ = phase;
    read_deadline_ = timeout_seconds ? After(*timeout_seconds) : kNever;
  }

  void Read() {
    // Pipelined requests wait in the socket once the buffer is full.
    if (reading_ || input_.size() > kMaxHttpHeaderBytes) return;
    reading_ = true;
    auto done = [self = shared_from_this()](error_code error, size_t size) {
      self->OnRead(error, size);
    };
    if (tls_) return tls_->async_read_some(asio::buffer(read_buffer_), done);
    socket_.async_read_some(asio::buffer(read_buffer_), std::move(done));
  }

  void OnRead(error_code error, size_t size) {
    reading_ = false;
    if (error || phase_ == Phase::kClosed) return Close();
    if (phase_ != Phase::kClosing) input_.append(read_buffer_.data(), size);
    Advance();
  }

  void Write() {
    write_deadline_ = After(settings_.options.send_timeout_seconds);
    const auto unsent = asio::buffer(sending_) + sent_;
    auto done = [self = shared_from_this()](error_code error, size_t size) {
      self->OnWrite(error, size);
    };
    if (tls_) return tls_->async_write_some(unsent, done);
    socket_.async_write_some(unsent, std::move(done));
  }

  void OnWrite(error_code error, size_t size) {
    if (error || phase_ == Phase::kClosed) return Close();
    sent_ += size;
    if (sent_ < sending_.size()) return Write();
    sent_ = 0;
    sending_.clear();
    if (sending_.capacity() > kReadBytes) sending_.shrink_to_fit();
    write_deadline_ = kNever;
    if (phase_ == Phase::kReplying && !source_ && output_.empty()) EndReply();
    Advance();
  }

  // Does whatever has become possible.
  void Advance() {
    if (phase_ == Phase::kClosed) return;
    Parse();
    if (source_ && woken_ && sending_.empty()) {
      woken_ = false;
      part_.body.clear();
      source_->Poll(part_);
      Frame(part_);
    }
    if (sending_.empty() && !output_.empty()) {
      sending_.swap(output_);
      Write();
    }
    Read();
  }

  void Parse() {
    while (phase_ <= Phase::kBody && !input_.empty()) {
      if (!parser_) BeginRequest();
      error_code error;
      input_.erase(0, parser_->put(asio::buffer(input_), error));
      const bool incomplete = error == http::error::need_more;
      if (error == http::error::header_limit ||
          (incomplete && input_.size() > kMaxHttpHeaderBytes)) {
        return Refuse(431, Concat("the headers are longer than ",
                                  kMaxHttpHeaderBytes, " bytes"));
      }
      if (error == http::error::body_limit) return RefuseLargeBody();
      if (error && !incomplete) {
        return Refuse(400, "not valid HTTP: " + error.message());
      }
      if (!parser_->is_header_done()) return;
      if (phase_ == Phase::kHeaders) OnHeaders();
      if (phase_ > Phase::kBody) return;
      Enter(Phase::kBody, settings_.options.header_timeout_seconds);
      if (incomplete) return;
      if (parser_->is_done()) Dispatch();
    }
  }

  void BeginRequest() {
    parser_.emplace();
    parser_->header_limit(kMaxHttpHeaderBytes);
    parser_->body_limit(settings_.max_body_bytes);
    request_ = {};
    chunked_ = false;
    if (phase_ == Phase::kIdle) {
      Enter(Phase::kHeaders, settings_.options.header_timeout_seconds);
    }
  }

  void OnHeaders() {
    const auto& message = parser_->get();
    const auto target = message.target();
    request_.method = std::string(message.method_string());
    request_.path = std::string(target.substr(0, target.find('?')));
    request_.authorization = std::string(message["Authorization"]);
    request_.request_id = std::string(message["X-Request-Id"]);
    request_.origin = std::string(message["Origin"]);
    request_.preflight_headers =
        std::string(message["Access-Control-Request-Headers"]);
    head_only_ = message.method() == http::verb::head;
    can_chunk_ = message.version() >= 11;
    keep_alive_ = can_chunk_ && message.keep_alive();

    ReplyPart refusal;
    settings_.handler.Screen(request_, refusal);
    if (refusal.last) return ReplyAndClose(refusal);
    if (std::cmp_greater(parser_->content_length().value_or(0),
                         settings_.max_body_bytes)) {
      return RefuseLargeBody();
    }
    if (!parser_->is_done() &&
        boost::beast::iequals(message["Expect"], "100-continue")) {
      output_ += "HTTP/1.1 100 Continue\r\n\r\n";
    }
    parser_->eager(true);
  }

  void Dispatch() {
    request_.body = std::move(parser_->get().body());
    parser_.reset();
    Enter(Phase::kReplying, std::nullopt);
    part_ = {};
    woken_ = true;
    source_ = settings_.handler.Handle(
        std::move(request_),
        [&loop = loop_, weak = weak_from_this()] { loop.Wake(weak); });
  }

  void RefuseLargeBody() {
    Refuse(413, Concat("body: is longer than the limit of ",
                       settings_.max_body_bytes, " bytes"));
  }

  void Refuse(int status, const std::string& reason) {
    ReplyPart refusal = settings_.handler.Refuse(status, reason);
    ReplyAndClose(refusal);
  }

  void ReplyAndClose(ReplyPart& reply) {
    parser_.reset();
    keep_alive_ = false;
    Enter(Phase::kReplying, std::nullopt);
    Frame(reply);
  }

  void FrameHead(const ReplyPart& part) {
    const auto reason = http::obsolete_reason(http::int_to_status(part.status));
    output_ +=
        Concat("HTTP/1.1 ", part.status, " ", std::string(reason),
               "\r\nContent-Type: ", part.content_type, "\r\n", part.headers);
    chunked_ = !part.last && can_chunk_;
    if (chunked_) output_ += "Transfer-Encoding: chunked\r\n";
    if (part.last) {
      output_ += Concat("Content-Length: ", part.body.size(), "\r\n");
    }
    keep_alive_ &= !loop_.stopping();
    output_ += keep_alive_ ? "\r\n" : "Connection: close\r\n\r\n";
  }

  // Queues a part, and leaves it ready for the next.
  void Frame(ReplyPart& part) {
    if (part.status != 0) FrameHead(part);
    part.status = 0;
    if (!part.body.empty() && !head_only_) {
      if (chunked_)
        absl::StrAppend(&output_, absl::Hex(part.body.size()), "\r\n");
      output_ += part.body;
      if (chunked_) output_ += "\r\n";
    }
    if (!part.last) return;
    if (chunked_) output_ += "0\r\n\r\n";
    part.body.clear();
    part.body.shrink_to_fit();
    source_.reset();
  }

  void EndReply() {
    head_only_ = false;
    if (keep_alive_) {
      return Enter(Phase::kIdle, settings_.options.keep_alive_seconds);
    }
    input_.clear();
    Enter(Phase::kClosing, kLingerSeconds);
    error_code ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  Loop& loop_;
  Settings& settings_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point read_deadline_ = kNever;
  Clock::time_point write_deadline_ = kNever;

  bool reading_ = false;
  std::array<char, kReadBytes> read_buffer_;
  std::string input_;  // Read, and not yet parsed.
  // Present while a request is arriving.
  std::optional<http::request_parser<http::string_body>> parser_;
  IncomingRequest request_;
  bool head_only_ = false;
  bool can_chunk_ = false;
  bool keep_alive_ = false;

  std::unique_ptr<ReplySource> source_;
  bool woken_ = false;
  ReplyPart part_;
  bool chunked_ = false;
  std::string output_;   // Framed, and waiting for `sending_` to be sent.
  std::string sending_;  // Not empty while a write is pending.
  size_t sent_ = 0;
};

void Loop::Start() {
  Sweep();
  thread_ = std::thread([this] { context_.run(); });
}

void Loop::Adopt(int socket, tcp protocol) {
  asio::post(context_, [this, socket, protocol] {
    tcp::socket stream(context_);
    error_code error;
    if (stream.assign(protocol, socket, error)) {
      close(socket);
      return;
    }
    std::ignore = stream.set_option(tcp::no_delay(true), error);
    auto connection = std::make_shared<Connection>(*this, std::move(stream));
    connections_.insert(connection);
    connection->Start();
  });
}

void Loop::Wake(const std::weak_ptr<Connection>& connection) {
  {
    const std::lock_guard lock(mutex_);
    woken_.push_back(connection);
    // The streams of one step share one wake-up.
    if (woken_.size() > 1) return;
  }
  asio::post(context_, [this] { PollWoken(); });
}

void Loop::PollWoken() {
  std::vector<std::weak_ptr<Connection>> woken;
  {
    const std::lock_guard lock(mutex_);
    woken.swap(woken_);
  }
  for (const std::weak_ptr<Connection>& weak : woken) {
    if (const auto connection = weak.lock()) connection->OnWake();
  }
}

void Loop::RequestStop() {
  asio::post(context_, [this] {
    stop_deadline_ = After(kStopSeconds);
    sweep_timer_.cancel();
  });
}

void Loop::Sweep() {
  const Clock::time_point now = Clock::now();
  for (auto next = connections_.begin(); next != connections_.end();) {
    const std::shared_ptr<Connection> connection = *next++;
    now > stop_deadline_ ? connection->Close()
                         : connection->CheckDeadlines(now);
  }
  if (stopping() && connections_.empty()) return;
  sweep_timer_.expires_after(kSweepInterval);
  sweep_timer_.async_wait([this](error_code) { Sweep(); });
}

class Transport final : public HttpTransport {
 public:
  explicit Transport(Settings settings)
      : settings_(std::move(settings)),
        loops_(MakeLoops(settings_)),
        acceptor_(loops_.front()->context()),
        retry_timer_(loops_.front()->context()) {}
  ~Transport() override { Stop(); }

  absl::Status Open() {
    const ListenOptions& listen = settings_.options.listen;
    if (!listen.ssl_certfile.empty() || !listen.ssl_keyfile.empty()) {
      QUIRE_RETURN_IF_ERROR(LoadCertificate());
    }
    if (const error_code error = Listen(listen)) {
      return absl::UnavailableError(Concat("cannot serve HTTP on ", listen.host,
                                           " port ", listen.port, ": ",
                                           error.message()));
    }
    Accept();
    for (const auto& loop : loops_) loop->Start();
    running_ = true;
    return absl::OkStatus();
  }

  int port() const override { return endpoint_.port(); }

  void Stop() override {
    if (!std::exchange(running_, false)) return;
    // From the acceptor's loop, so that no connection is adopted afterwards.
    asio::post(loops_.front()->context(), [this] {
      error_code ignored;
      std::ignore = acceptor_.close(ignored);
      for (const auto& loop : loops_) loop->RequestStop();
    });
    for (const auto& loop : loops_) loop->Join();
  }

 private:
  static std::vector<std::unique_ptr<Loop>> MakeLoops(Settings& settings) {
    std::vector<std::unique_ptr<Loop>> loops(ThreadsForCores(4, 1, 4));
    for (auto& loop : loops) loop = std::make_unique<Loop>(settings);
    return loops;
  }

  absl::Status LoadCertificate() {
    const ListenOptions& listen = settings_.options.listen;
    asio::ssl::context& tls =
        settings_.tls.emplace(asio::ssl::context::tls_server);
    SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
    error_code error;
    if (tls.use_certificate_chain_file(listen.ssl_certfile, error) ||
        tls.use_private_key_file(listen.ssl_keyfile, asio::ssl::context::pem,
                                 error)) {
      return InvalidArgument("cannot use --ssl-certfile ", listen.ssl_certfile,
                             " with --ssl-keyfile ", listen.ssl_keyfile, ": ",
                             error.message());
    }
    return absl::OkStatus();
  }

  error_code Listen(const ListenOptions& listen) {
    error_code error;
    const auto found = tcp::resolver(acceptor_.get_executor())
                           .resolve(listen.host, std::to_string(listen.port),
                                    tcp::resolver::passive, error);
    if (error) return error;
    // Of a name such as localhost, most clients try the IPv4 address.
    endpoint_ = *found.begin();
    for (const auto& entry : found) {
      if (entry.endpoint().address().is_v4()) endpoint_ = entry;
    }
    if (acceptor_.open(endpoint_.protocol(), error)) return error;
    fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
    constexpr int kBacklog = 65535;  // The kernel cuts it to somaxconn.
    if (acceptor_.set_option(tcp::acceptor::reuse_address(true), error) ||
        acceptor_.non_blocking(true, error) ||
        acceptor_.bind(endpoint_, error) || acceptor_.listen(kBacklog, error)) {
      return error;
    }
    endpoint_ = acceptor_.local_endpoint(error);
    return error;
  }

  // Asio's own accept would leak sockets into a worker that is being restarted.
  void Accept() {
    if (!acceptor_.is_open()) return;
    int socket = -1;
    while ((socket = accept4(acceptor_.native_handle(), nullptr, nullptr,
                             SOCK_CLOEXEC)) >= 0) {
      loops_[accepted_++ % loops_.size()]->Adopt(socket, endpoint_.protocol());
    }
    const auto again = [this](error_code) { Accept(); };
    if (errno == EAGAIN || errno == ECONNABORTED) {
      return acceptor_.async_wait(tcp::acceptor::wait_read, again);
    }
    // Out of descriptors or memory. Callers wait in the backlog meanwhile.
    retry_timer_.expires_after(kSweepInterval);
    retry_timer_.async_wait(again);
  }

  Settings settings_;
  std::vector<std::unique_ptr<Loop>> loops_;
  tcp::acceptor acceptor_;
  asio::steady_timer retry_timer_;
  tcp::endpoint endpoint_;
  size_t accepted_ = 0;
  bool running_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpTransport>> HttpTransport::Start(
    const HttpOptions& options, int64_t max_body_bytes,
    RequestHandler& handler) {
  auto transport =
      std::make_unique<Transport>(Settings{options, max_body_bytes, handler});
  QUIRE_RETURN_IF_ERROR(transport->Open());
  return transport;
}

}  // namespace quire
