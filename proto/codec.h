// Converts between the cluster protocol's messages and the structs in common/.

#ifndef QUIRE_PROTO_CODEC_H_
#define QUIRE_PROTO_CODEC_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/step.h"
#include "common/worker_options.h"
#include "quire/v1/cluster.pb.h"

namespace quire {

// Both ends of the stream accept messages up to this size.
inline constexpr int kMaxClusterMessageBytes = 1 << 30;

void Encode(const WorkerOptions& options, v1::cluster::Configure& message);
void Encode(const StepPlan& plan, v1::cluster::StepPlan& message);
void Encode(const StepResult& result, v1::cluster::StepResult& message);
void Encode(const absl::Status& status, v1::cluster::Failure& message);

// These check a message's form. Whether its numbers make sense is left to the
// receiver.
absl::StatusOr<WorkerOptions> Decode(const v1::cluster::Configure& message);
absl::StatusOr<StepPlan> Decode(const v1::cluster::StepPlan& message);
absl::StatusOr<StepResult> Decode(const v1::cluster::StepResult& message);
absl::Status Decode(const v1::cluster::Failure& message);

}  // namespace quire

#endif  // QUIRE_PROTO_CODEC_H_
