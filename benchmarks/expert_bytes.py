"""Counts the bytes that a chat model uploads per generated token under several budgets, on the simulator.

python benchmarks/expert_bytes.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
from typing import Any

import torch
import transformers

import torchferry as ferry
from torchferry._tools.bench.workloads.experts import PROMPTS, SHARES

TOKENS = 24


def answer(model: Any, prompt: torch.Tensor) -> int:
    """Returns the bytes that the answer's tokens have moved, without those for the prompt."""
    output = model(prompt)
    token = output.logits[:, -1:].argmax(-1)
    before = ferry.stats().bytes
    for _ in range(TOKENS):
        output = model(token, past_key_values=output.past_key_values)
        token = output.logits.argmax(-1)
    return ferry.stats().bytes - before


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    ferry.sim.enable()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"The model has {size / 2**20:,.0f} MiB.")
    for share in SHARES:
        ferry.offload(model, "sim:0", budget=int(share * size))
        moved = sum(answer(model, prompt["input_ids"]) for prompt in prompts) / (TOKENS * len(prompts))
        print(f"A budget of {share:.0%}: {moved / 2**20:,.0f} MiB per token", flush=True)


if __name__ == "__main__":
    main()
