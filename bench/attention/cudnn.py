"""Times cuDNN on contiguous keys and values, for cases written as attention_bench takes them."""

import statistics
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
ROTATED_BYTES = 256 << 20
MIN_LAYERS, MAX_LAYERS = 4, 256
REPLAYS = 5
STANDARD_CASES = ["64x1x2048", "256x1x1024", "1x1x131072", "32x256x256", "8x1024x1024", "1x8192x8192"]


def uniform(batch: int, heads: int, tokens: int, bound: float) -> torch.Tensor:
    return torch.empty(batch, heads, tokens, HEAD_DIM, dtype=torch.bfloat16, device="cuda").uniform_(-bound, bound)


def median_seconds(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(float(events[i].elapsed_time(events[i + 1])) for i in range(REPLAYS)) / 1e3


def measure(case: str) -> None:
    batch, queries, context = (int(part) for part in case.split("x"))
    if queries not in (1, context):
        sys.exit(f"{case}: PyTorch's causal mask fits only one query or a whole prompt")
    size = 2 * batch * context * KV_HEADS * HEAD_DIM * 2
    num_layers = min(max(-(-ROTATED_BYTES // size), MIN_LAYERS), MAX_LAYERS)
    query = uniform(batch, HEADS, queries, 3)
    layers = [[uniform(batch, KV_HEADS, context, 1) for _ in range(2)] for _ in range(num_layers)]

    def run() -> None:
        for keys, values in layers:
            scaled_dot_product_attention(query, keys, values, is_causal=queries > 1, enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        run()
        with torch.cuda.graph(graph):
            run()
    seconds = median_seconds(graph) / num_layers
    flops = 4 * batch * queries * (context - queries / 2) * HEADS * HEAD_DIM
    print(
        f"{case:24} {seconds * 1e6:10.2f} us {size / seconds / 1e12:6.2f} TB/s {flops / seconds / 1e12:6.1f} TFLOP/s",
        flush=True,
    )


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in sys.argv[1:] or STANDARD_CASES:
        measure(name)
