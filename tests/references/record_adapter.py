"""Saves a random LoRA for the real model, and records PEFT's greedy output with it. Needs PyTorch and PEFT."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).resolve().parents[1] / "data" / "references" / "real-lora"
# Every kind of linear layer, with each option that changes a module's scale or rank.
CONFIG = LoraConfig(
    task_type="CAUSAL_LM",
    target_modules=r".*\.(0|14|29)\..*_proj|lm_head",
    r=3,
    lora_alpha=2,
    use_rslora=True,
    rank_pattern={"lm_head": 1, "v_proj": 5},
    alpha_pattern={r"layers\.14\.mlp\..*": 4},
)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), CONFIG)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.1)
    model.save_pretrained(FOLDER, save_embedding_layers=False)
    (FOLDER / "README.md").unlink()

    prompt = AutoTokenizer.from_pretrained(MODEL)("The three largest cities in Europe are").input_ids
    tokens, logprobs = list(prompt), []
    for _ in range(16):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        logprobs.append(round(float(best.values), 5))
    sample = {"prompt_ids": prompt, "token_ids": tokens[len(prompt) :], "logprobs": logprobs}
    FOLDER.with_suffix(".json").write_text(json.dumps(sample) + "\n")


if __name__ == "__main__":
    main()
