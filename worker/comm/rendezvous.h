#ifndef QUIRE_WORKER_COMM_RENDEZVOUS_H_
#define QUIRE_WORKER_COMM_RENDEZVOUS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// How the ranks of a group find each other in one epoch.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual void Announce(const std::string& key, const std::string& value) = 0;
  // Blocks until some rank has announced `key`, or the epoch has ended.
  virtual absl::StatusOr<std::string> Await(const std::string& key) = 0;
  // Fails once the epoch has ended.
  virtual absl::Status status() = 0;
};

}  // namespace quire

#endif  // QUIRE_WORKER_COMM_RENDEZVOUS_H_
