"""Records transformers' DeepSeek V4 rotary embedding, for tests/kernels/rope. Needs PyTorch."""

import json
from pathlib import Path

import torch
from transformers.models.deepseek_v4 import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding, apply_rotary_pos_emb

OUTPUT = Path(__file__).resolve().parents[1] / "data" / "references" / "deepseek_v4_rope.json"
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
# The parameter set, the stride of the position group, whether to rotate back, and the entries.
CASES = [
    ("main", 1, False, [0, 1, 127, 3000]),
    ("compress", 1, False, [5, 70001]),
    ("compress", 4, False, [3, 17000]),
    ("compress", 128, False, [1, 530]),
    ("compress", 1, True, [9, 66000]),
]


def main():
    config = DeepseekV4Config(rope_parameters=dict(YARN), max_position_embeddings=1 << 20)
    embedding = DeepseekV4RotaryEmbedding(config)
    width = config.qk_rope_head_dim
    head = (torch.arange(config.head_dim) * 37 % 64 - 32) / 32  # Exact in bfloat16.
    cases = []
    for name, stride, inverse, entries in CASES:
        x = head.expand(1, 1, len(entries), -1)
        cos, sin = embedding(x, position_ids=torch.tensor([entries]) * stride, layer_type=name)
        out = apply_rotary_pos_emb(x, cos, -sin if inverse else sin)[0, 0]
        assert torch.equal(out[:, :-width], x[0, 0, :, :-width])
        rotated = [[round(value, 6) for value in row] for row in out[:, -width:].tolist()]
        case = {"rope": config.rope_parameters[name], "stride": stride, "inverse": inverse, "entries": entries}
        cases.append(case | {"rotated": rotated})
    OUTPUT.write_text(json.dumps({"head": head.tolist(), "cases": cases}) + "\n")


if __name__ == "__main__":
    main()
