// The input is a config.json.

#include "common/model_config.h"
#include "tests/fuzz/fuzz_target.h"

namespace quire {

void Fuzz(std::string_view input) {
  const auto config = ParseModelConfig(input);
  if (!config.ok()) return;
  Require(config->num_kv_heads > 0 &&
          config->num_heads % config->num_kv_heads == 0);
  for (const int ranks : {1, 3, 8}) {
    CheckTensorParallelSize(*config, ranks).IgnoreError();
  }
}

}  // namespace quire
