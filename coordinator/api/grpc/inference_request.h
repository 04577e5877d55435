// Translates the requests of quire.v1.Inference.

#ifndef QUIRE_COORDINATOR_API_GRPC_INFERENCE_REQUEST_H_
#define QUIRE_COORDINATOR_API_GRPC_INFERENCE_REQUEST_H_

#include "absl/status/statusor.h"
#include "coordinator/api/request/api_request.h"
#include "quire/v1/inference.pb.h"

namespace quire {

absl::StatusOr<ApiRequest> FromProto(const v1::GenerateRequest& proto,
                                     bool stream);
absl::StatusOr<TokenizeRequest> FromProto(const v1::TokenizeRequest& proto);

}  // namespace quire

#endif  // QUIRE_COORDINATOR_API_GRPC_INFERENCE_REQUEST_H_
