#!/usr/bin/env bash
# Measures the coordinator alone, over HTTP and gRPC. Usage: bench/serving/run.sh [BIN_FOLDER]
set -euo pipefail
bin=${1:-build/bin}
model=$(dirname "$0")/../../tests/data/tiny/target

# measure PROTOCOL STEP_MICROSECONDS BENCH_ARGUMENT...
measure() {
  local protocol=$1 step=$2 url address
  shift 2
  echo "== $protocol, steps of $step us: $*"
  coproc server { exec "$bin/serving_bench" "$model" "$step"; }
  local pid=$!
  exec 3<&"${server[0]}"
  read -r _ url _ _ address <&3
  local target=(--address "$address")
  if [[ $protocol == http ]]; then target=(--url "$url"); fi
  "$bin/quire" bench "${target[@]}" --vocab-size 4000 --json "$@" || true
  kill "$pid"
  cat <&3
  wait "$pid"
}

for protocol in http grpc; do
  measure "$protocol" 0 single --output-len 1 --num-prompts 2000 # The latency that a first token gains.
  measure "$protocol" 4000 batch                                 # The steps allow 64,000 tokens a second.
  measure "$protocol" 0 batch                                    # The coordinator's own ceiling.
done
