"""Trains a LoRA on pretrained GPT-2, on a simulated device that is too small for it.

Run it with `python examples/finetune.py`. It needs transformers and peft, and downloads 550 MB.
"""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchferry as ferry

NAME = "openai-community/gpt2"
DEVICE_MEMORY = 384 << 20  # the weights take 475 MiB
LOADING: dict[str, Any] = {"use_kernels": False}  # the Hub has none for the simulator
TEXTS = [
    "The ferry leaves the harbour at dawn, and it reaches the island before the market opens.",
    "The ferry leaves the island at dusk, and it reaches the harbour before the lamps are lit.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    ferry.sim.enable()
    device = torch.device("sim:0")
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    batch = ferry.to(tokenizer(TEXTS, return_tensors="pt", padding=True), device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def train(label: str, base: Any, context: Callable[[], Any] = contextlib.nullcontext) -> list[float]:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)).train()
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
        torch.accelerator.reset_peak_memory_stats()
        losses = []
        for _ in range(options.steps):
            with context():
                loss = model(**batch, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        peak = torch.accelerator.max_memory_allocated() >> 20
        print(f"{label}, at most {peak} MiB on the device: {' '.join(f'{loss:.4f}' for loss in losses)}")
        return losses

    ferry.sim.set_memory_limit(DEVICE_MEMORY)
    try:
        AutoModelForCausalLM.from_pretrained(NAME, **LOADING).to(device)
    except torch.OutOfMemoryError:
        print(f"The plain model does not fit in {DEVICE_MEMORY >> 20} MiB.")
    else:
        raise SystemExit("The plain model should not have fitted.")

    base = ferry.from_pretrained(AutoModelForCausalLM, NAME, device, budget="256MiB", train=True, **LOADING)
    losses = train("Offloaded", base, ferry.offload_activations)
    ferry.restore(base)

    ferry.sim.set_memory_limit(None)
    if losses != train("Without the cap", AutoModelForCausalLM.from_pretrained(NAME, **LOADING).to(device)):
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main()
