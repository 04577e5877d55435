// Reading JSON that a caller sent.

#ifndef QUIRE_COORDINATOR_API_REQUEST_REQUEST_FIELDS_H_
#define QUIRE_COORDINATOR_API_REQUEST_REQUEST_FIELDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "coordinator/api/request/api_request.h"
#include "nlohmann/json_fwd.hpp"

namespace quire {

using Json = nlohmann::ordered_json;

// These bound the stack, time and memory that a document can cost.
inline constexpr int kMaxJsonDepth = 64;
inline constexpr int kMaxJsonMembersPerObject = 2048;
inline constexpr int kMaxJsonMembers = 1 << 18;
inline constexpr int kMaxJsonValues = 1 << 22;

// Errors start with `field`.
absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     std::string_view field);

// Reads the members of an object, where null means absent. It keeps the first
// error, so that a run of reads needs one check.
class RequestFields {
 public:
  explicit RequestFields(Json& object) : object_(object) {}

  Json* Find(std::string_view name);

  // Leaves `out` alone if the member is absent.
  template <typename T>
  void Read(std::string_view name, T& out) {
    if (Json* value = Find(name)) Convert(name, *value, out);
  }

  // These move a member out. Null if it is absent, or of another type.
  SharedJson TakeList(std::string_view name);
  SharedJson TakeObject(std::string_view name);

  // These may move from `value`.
  void Convert(std::string_view name, Json& value, bool& out);
  void Convert(std::string_view name, Json& value, int64_t& out);
  void Convert(std::string_view name, Json& value, double& out);
  void Convert(std::string_view name, Json& value, std::string& out);
  void Convert(std::string_view name, Json& value, std::vector<int32_t>& out);
  template <typename T>
  void Convert(std::string_view name, Json& value, std::optional<T>& out) {
    Convert(name, value, out.emplace());
  }

  void Fail(std::string_view name, std::string_view problem);
  const absl::Status& status() const { return status_; }

 private:
  Json& object_;
  absl::Status status_;
};

// The names are the same in a request and in generation_config.json.
void ReadSamplingOptions(RequestFields& fields, SamplingOptions& options);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_REQUEST_REQUEST_FIELDS_H_
