// DFlash (Chen, Liang and Liu, arXiv 2602.06036): a small transformer drafts a
// block of tokens in one pass. It knows the context only through keys and
// values computed from the target's hidden states.

#ifndef QUIRE_WORKER_SPECULATION_DFLASH_H_
#define QUIRE_WORKER_SPECULATION_DFLASH_H_

#include <memory>

#include "absl/status/statusor.h"
#include "worker/speculation/drafter.h"

namespace quire {

absl::StatusOr<std::unique_ptr<Drafter>> LoadDFlash(ModelContext& context,
                                                    LanguageModel& target);

}  // namespace quire

#endif  // QUIRE_WORKER_SPECULATION_DFLASH_H_
